"""Answers a prompt with SmolLM2, with every step from embedding to sampling on the device.

Needs the `smollm2` extra. The first run downloads 270 MB of weights. `--compare` needs torch and transformers too.
"""

import argparse
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401  # Teaches NumPy the weights' type.
import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import SandboxedEnvironment
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import opkiln
from opkiln import Tensor, ops

Weights = Mapping[str, NDArray[Any]]
Layer = Callable[[Tensor], Tensor]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BITS = {"f32": 32, "8": 8, "4": 4}
# So many 4-bit weights share a scale.
BLOCK = 32
# A prompt goes through the model in pieces of so many tokens, which bounds the memory for its scores.
PIECE = 128


@functools.cache
def specs() -> Any:
    return opkiln.load(Path(__file__).with_suffix(".op"))


def in_8_bits(w: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Codes, and a scale for each row."""
    scales = np.maximum(np.abs(w).max(axis=1), 1e-30) / 127
    return np.rint(w / scales[:, None]).astype(np.int8), scales


def in_4_bits(w: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Pairs of codes, and a scale for each block. That has the sign which makes the block's largest weight -8."""
    blocks = np.pad(w, ((0, 0), (0, -w.shape[1] % BLOCK))).reshape(len(w), -1, BLOCK)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2, keepdims=True), axis=2)
    scales = np.where(largest == 0, 1, largest / -8)
    codes = np.minimum(np.rint(blocks / scales) + 8, 15).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


def linear(device: opkiln.Device, bits: int, *parts: NDArray[Any]) -> Layer:
    """The product with these matrices, whose results stand side by side."""
    w = np.concatenate(parts).astype(np.float32)
    if bits == 32:
        return functools.partial(ops.dense, w=device.tensor(w))
    codes, scales = map(device.tensor, in_8_bits(w) if bits == 8 else in_4_bits(w))
    if bits == 8:
        return functools.partial(ops.dense, w=codes, w_scale=scales)
    return functools.partial(ops.dense_4bit, w=codes, scales=scales)


class Block:
    """One of the model's layers: attention, and then a gated perceptron."""

    def __init__(
        self, device: opkiln.Device, config: Mapping[str, Any], weights: Weights, name: str, bits: int
    ) -> None:
        def project(*parts: str) -> Layer:
            return linear(device, bits, *(weights[f"{name}.{part}_proj.weight"] for part in parts))

        def norm(part: str) -> Layer:
            return normaliser(device, config, weights[f"{name}.{part}_layernorm.weight"])

        self._before_attention, self._before_gate = norm("input"), norm("post_attention")
        self._heads, self._merge = project("self_attn.q", "self_attn.k", "self_attn.v"), project("self_attn.o")
        self._up, self._down = project("mlp.gate", "mlp.up"), project("mlp.down")

    def __call__(self, x: Tensor, cache: Tensor, at: Tensor, frequency: Tensor) -> Tensor:
        (keys, values), length, own = cache, len(x), specs()
        groups, _, size = keys.shape
        q = own.remember(keys, values, self._heads(self._before_attention(x)).reshape(length, -1, size), at, frequency)
        seen = own.attend(q.reshape(length, groups, -1, size), keys, values, at)
        x = ops.add(x, self._merge(seen.reshape(length, -1)))
        return ops.add(x, self._down(own.gate(self._up(self._before_gate(x)).reshape(length, 2, -1))))


def normaliser(device: opkiln.Device, config: Mapping[str, Any], weight: NDArray[Any]) -> Layer:
    return functools.partial(ops.rms_norm, weight=device.tensor(weight.astype(np.float32)), eps=config["rms_norm_eps"])


class Model:
    def __init__(self, device: opkiln.Device, config: Mapping[str, Any], weights: Weights, bits: int) -> None:
        self._device, self._config = device, config
        self._blocks = [
            Block(device, config, weights, f"model.layers.{n}", bits) for n in range(config["num_hidden_layers"])
        ]
        table = weights["model.embed_tokens.weight"]
        self._table = device.tensor(table)
        self._norm = normaliser(device, config, weights["model.norm.weight"])
        # Errors in the last product go straight into the logits, so it keeps 8 bits.
        self._head = linear(device, max(bits, 8), weights.get("lm_head.weight", table))
        size = config["hidden_size"] // config["num_attention_heads"]
        self._frequency = device.tensor(1 / config["rope_theta"] ** (np.arange(0, size, 2, dtype=np.float32) / size))

    def caches(self, capacity: int) -> list[Tensor]:
        """For each block, room for the keys and values of so many tokens."""
        shape = 2, self._config["num_key_value_heads"], capacity, 2 * len(self._frequency)
        return [ops.fill(shape, 0.0, device=self._device) for _ in self._blocks]

    def logits(self, tokens: Tensor, caches: Sequence[Tensor], at: Tensor) -> Tensor:
        """Adds tokens to the text, moves `at` past them, and rates each token that could follow."""
        x = specs().embed(self._table, tokens)
        for block, cache in zip(self._blocks, caches, strict=True):
            x = block(x, cache, at, self._frequency)
        ops.add(at, len(tokens), out=at)
        return self._head(self._norm(x[-1:]))[0]

    def generate(self, prompt: Sequence[int], most: int, temperature: float = 0.0, seed: int = 0) -> Iterator[int]:
        """Gives each new token as soon as it is known. The last one may be the token that ends a text."""
        device, room = self._device, self._config["max_position_embeddings"] - len(prompt)
        if not prompt or not 0 < most <= room:
            raise ValueError(f"a prompt of {len(prompt)} tokens leaves room for {max(room, 0)} more, not {most}")
        caches, at, token = self.caches(len(prompt) + most), device.tensor([0]), device.empty((1,), "i32")

        def advance(tokens: Tensor) -> None:
            specs().sample(self.logits(tokens, caches, at), at, seed, temperature, temperature == 0, out=token)

        with device.record() as step:
            advance(token)
        for start in range(0, len(prompt), PIECE):
            advance(device.tensor(list(prompt[start : start + PIECE])))
        for count in range(most):
            if count:
                step.run()
            yield (chosen := int(token.numpy()[0]))
            if chosen == self._config["eos_token_id"]:
                return


def in_transformers(model: Any, prompt: Sequence[int], most: int) -> Iterator[int]:
    """Its greedy tokens. It hands them to a streamer, so it runs in a thread."""
    import torch

    pieces: SimpleQueue[Any] = SimpleQueue()
    streamer = SimpleNamespace(put=pieces.put, end=lambda: None)
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(
            model.generate, torch.tensor([prompt]), max_new_tokens=most, do_sample=False, streamer=streamer
        )
        job.add_done_callback(lambda _: pieces.put(None))
        # The prompt comes first.
        yield from (int(each) for each in itertools.islice(iter(pieces.get, None), 1, None))
        job.result()


def stream(name: str, tokens: Iterable[int], tokenizer: Tokenizer) -> list[int]:
    """Prints the text as it comes, and then the speed."""
    decoder, found, times = DecodeStream(skip_special_tokens=True), [], [time.perf_counter()]
    for token in tokens:
        found.append(token)
        times.append(time.perf_counter())
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    speed = f", then {(len(found) - 1) / (times[-1] - times[1]):.1f} tokens a second" if len(found) > 1 else ""
    print(f"\n[{name}: {times[1] - times[0]:.2f} s to the first token{speed}]")
    return found


def as_chat(folder: Path, prompt: str) -> str:
    """The prompt in the form that the model was trained on."""
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    messages = [{"role": "user", "content": prompt}]
    return SandboxedEnvironment().from_string(template).render(messages=messages, add_generation_prompt=True)


def answer(folder: Path, options: argparse.Namespace) -> bool:
    """False if transformers should have given the same tokens, and did not."""
    device, tokenizer = opkiln.device(), Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    config = json.loads((folder / "config.json").read_bytes())
    model = Model(device, config, load_file(folder / "model.safetensors"), BITS[options.bits])
    prompt = tokenizer.encode(as_chat(folder, options.prompt)).ids
    tokens = model.generate(prompt, options.tokens, options.temperature, options.seed)
    ours = stream(f"opkiln on {device.name}", tokens, tokenizer)
    if not options.compare:
        return True
    import torch
    from transformers import LlamaForCausalLM

    peer = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = stream("transformers in f32, greedy", in_transformers(peer, prompt, options.tokens), tokenizer)
    print(f"the tokens {'are the same' if ours == theirs else 'differ'}")
    return ours == theirs or options.bits != "f32" or options.temperature > 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Explain what a kiln is, and how it is used.")
    parser.add_argument("--bits", choices=BITS, default="8", help="of each weight (default: 8)")
    parser.add_argument("--tokens", type=int, default=200, help="the most to write (default: 200)")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="one that has the model's files, in place of a download")
    parser.add_argument("--compare", action="store_true", help="run transformers too")
    options = parser.parse_args(arguments)
    try:
        folder = options.folder or Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
        return 0 if answer(folder, options) else 1
    except KeyError as error:
        print(f"error: the model's files lack {error}", file=sys.stderr)
        return 1
    except (OSError, ValueError, opkiln.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
