from everlite_cli.main import main

main()
