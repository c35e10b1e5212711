"""Tokens a second of SmolLM2-135M with random weights, beside transformers compiled with a static cache, on a GPU.

python -m benchmarks.decoding [--tokens N] [--no-peer]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sized
from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import opkiln
from examples import smollm2

CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
PROMPT = list(range(100, 132))
ROUNDS = 3


def report(name: str, generate: Callable[[], Sized]) -> None:
    """The time is that of whole answers, with their prompt, after two that build the kernels."""
    speeds = []
    for _ in range(2 + ROUNDS):
        start = time.perf_counter()
        speeds.append(len(generate()) / (time.perf_counter() - start))
    print(f"{name:44}{statistics.median(speeds[2:]):8.0f} tokens a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers, which compiles for minutes")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    peer, device = LlamaForCausalLM(LlamaConfig(**CONFIG)), opkiln.device("cuda")
    weights = {name: weight.detach().numpy() for name, weight in peer.named_parameters()}

    def ours(model: smollm2.Model) -> list[int]:
        return list(model.generate(PROMPT, arguments.tokens))

    def theirs() -> list[int]:
        prompt = torch.tensor([PROMPT], device="cuda")
        # With a static cache, `generate` compiles the step and replays it as a CUDA graph.
        made = peer.generate(prompt, max_new_tokens=arguments.tokens, do_sample=False, cache_implementation="static")
        return made[0, len(PROMPT) :].tolist()

    print(device.name)
    for name, bits in smollm2.BITS.items():
        report(f"opkiln, --bits {name}", partial(ours, smollm2.Model(device, CONFIG, weights, bits)))
    if not arguments.no_peer:
        peer.to("cuda", torch.bfloat16)
        report("transformers in bf16, compiled, static cache", theirs)


if __name__ == "__main__":
    main()
