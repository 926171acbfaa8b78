"""What transformers and PEFT make of a checkpoint. For tests marked `oracle`."""

import numpy as np

import everlite

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def their_logits(checkpoint, ids):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def their_tokenizer(checkpoint):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint)


def prefill_then_decode(bundle, ids, **options):
    session = everlite.load(bundle, **options).session()
    return np.concatenate([session.logits(ids[:-20]), *(session.logits([token]) for token in ids[-20:])])


def trained(model, options, ids, folder):
    """Saves a random adapter, and returns its logits."""
    import peft
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        logits = model(input_ids=torch.tensor([ids])).logits[0].numpy()
    model.save_pretrained(folder)
    return logits


def litert_lm_answer(file, prompt, tokens, on_gpu=False):
    """Greedy, with no chat template."""
    import litert_lm

    backend = litert_lm.Backend.GPU() if on_gpu else litert_lm.Backend.CPU()
    options = {"sampler_config": litert_lm.SamplerConfig(top_k=1), "max_output_tokens": tokens}
    with (
        litert_lm.Engine(str(file), backend=backend, cache_dir=":nocache") as engine,
        engine.create_session(apply_prompt_template=False, **options) as session,
    ):
        session.run_prefill([prompt])
        return session.run_decode().texts[0]
