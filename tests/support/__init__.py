"""What the tests share: tiny models, references, and scripts that run in a process of their own."""
