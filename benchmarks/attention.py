"""`lengthgen.attend` beside plain causal SDPA, x-transformers and FlexAttention. 8 heads × 64, fp32, batch 1.

Usage: python benchmarks/attention.py [forward] [peers] [backward] [rows] [compiled] [documents] [memory]
       [windows] [--device cuda]
"""

import argparse
from functools import partial

import torch
from common import forget_peak, in_new_process, print_machine, print_table, race, resident_megabytes
from torch.nn.functional import scaled_dot_product_attention

import lengthgen as lg
from lengthgen.encodings import ENCODINGS
from lengthgen.weightings import WEIGHTINGS

HEADS, DIM = 8, 64
FAST = ["alibi", "sandwich", "kerple-log", "kerple-power", "t5", "rope", "xpos"]
RECENT = ["ssmax", "pope", "cope", "path", "dape", "stick-breaking", "entmax"]


def inputs(tokens, device, grad=False):
    return [torch.randn(1, HEADS, tokens, DIM, device=device, requires_grad=grad) for _ in range(3)]


def ours(kind, device, **keywords):
    if kind in list(WEIGHTINGS.kinds):
        return partial(lg.attend, weighting=kind, **keywords)
    return partial(lg.attend, encoding=lg.encoding(kind, heads=HEADS, head_dim=DIM).to(device), **keywords)


def plain(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def x_transformers(kind, flash, device):
    """Its attention core with its own bias module, as its layers call them."""
    from x_transformers.attend import Attend
    from x_transformers.x_transformers import AlibiPositionalBias, RelativePositionBias

    core = Attend(causal=True, heads=HEADS, flash=flash).to(device)
    bias = AlibiPositionalBias(HEADS) if kind == "alibi" else RelativePositionBias(DIM**0.5, causal=True, heads=HEADS)
    bias.to(device)
    return lambda q, k, v: core(q, k, v, attn_bias=bias(q.shape[2], k.shape[2]))[0]


def flex_alibi(tokens, device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    slopes = 2 ** -torch.arange(1.0, HEADS + 1, device=device)
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, tokens, tokens, device=device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, score_mod=lambda score, b, h, i, j: score - slopes[h] * (i - j), block_mask=mask)


def show(title, columns):
    """Print a table with a column for each length, from races that plain SDPA took part in."""
    table = []
    for name in next(iter(columns.values())):
        cells = [f"{time[name] * 1e3:,.0f} ms, {time[name] / time['plain SDPA']:.2f} ×" for time in columns.values()]
        table.append([name, *cells])
    print_table([title, *(f"{tokens:,} tokens" for tokens in columns)], table)


def show_backward(title, contenders, tokens, rounds, device):
    """Time the forward and the backward pass of each contender, and print the table."""
    both_passes = {name: with_backward(attention) for name, attention in contenders.items()}
    show(title, {tokens: timed(both_passes, inputs(tokens, device, grad=True), rounds)})


def show_memory(title, kinds, mode, device, lengths=(2048, 4096, 8192)):
    """Print each kind's peak memory at each length. Each peak needs a process of its own."""
    table = []
    for kind in kinds:
        peaks = [float(in_new_process("--device", device, "--peak", kind, tokens, mode)) for tokens in lengths]
        table.append([kind, *(f"{megabytes:,.0f} MB" for megabytes in peaks)])
    print_table([f"{title}, above the inputs", *(f"{tokens:,} tokens" for tokens in lengths)], table)


def timed(contenders, tensors, rounds):
    return race({name: partial(attention, *tensors) for name, attention in contenders.items()}, rounds)


@torch.no_grad()
def forward(device):
    contenders = {"plain SDPA": plain} | {kind: ours(kind, device) for kind in FAST}
    show("Forward", {tokens: timed(contenders, inputs(tokens, device), 5) for tokens in (4096, 8192)})


@torch.no_grad()
def peers(device):
    columns = {}
    for tokens in (4096, 8192):
        contenders = {
            "plain SDPA": plain,
            "alibi": ours("alibi", device),
            "t5": ours("t5", device),
            "x-transformers ALiBi, flash": x_transformers("alibi", True, device),
            "x-transformers ALiBi": x_transformers("alibi", False, device),
            "x-transformers T5": x_transformers("t5", False, device),  # its layers refuse T5 with flash
        }
        tensors = inputs(tokens, device)
        wanted = contenders["alibi"](*tensors)
        try:
            flex = flex_alibi(tokens, device)
            flex(*tensors)
            contenders["FlexAttention ALiBi, compiled"] = flex
        except Exception as error:  # it needs a compiler, and does not run on every processor
            print(f"FlexAttention does not run here: {type(error).__name__}")
        for name in contenders:
            if "ALiBi" in name and tokens == 4096:  # the race is fair only if all compute the same thing
                torch.testing.assert_close(contenders[name](*tensors), wanted, atol=1e-4, rtol=0)
        columns[tokens] = timed(contenders, tensors, 3 if tokens == 4096 else 1)
    show("Forward, with peers", columns)
    with torch.enable_grad():
        contenders = {name: contenders[name] for name in ("plain SDPA", "t5", "x-transformers T5")}
        show_backward("Forward + backward, with peers", contenders, 4096, 3, device)


def with_backward(attention):
    return lambda *tensors: attention(*tensors).sum().backward()


def backward(device):
    contenders = {"plain SDPA": plain} | {kind: ours(kind, device) for kind in [*FAST, "smoothed-sandwich", "fire"]}
    show_backward("Forward + backward", contenders, 4096, 9, device)


def rows(device):
    """Methods that need whole rows of scores, and their peers. Under low scores, no far key can be skipped."""
    hidden = torch.randn(1, 2048, HEADS * DIM, device=device, requires_grad=True)
    contenders = {"plain SDPA": plain} | {kind: ours(kind, device, hidden=hidden) for kind in RECENT}
    contenders["rope, keep = 0.75"] = ours({"kind": "rope", "keep": 0.75}, device)
    for kind in ("cope", "stick-breaking"):
        contenders[f"{kind}, low scores"] = lambda q, k, v, kind=kind: contenders[kind](q - 1, k + 1, v)
    show_backward("Forward + backward", contenders, 2048, 7, device)
    show_memory("Forward + backward", RECENT, "backward", device)


def compiled(device):
    contenders = {"plain SDPA": plain}
    for kind in ("rope", "alibi", "t5", "fire"):
        contenders[kind] = ours(kind, device)
        contenders[f"{kind}, compiled"] = torch.compile(ours(kind, device), fullgraph=True)
    show_backward("Forward + backward", contenders, 4096, 3, device)
    show_memory("Compiled, forward + backward", ("rope", "t5", "fire"), "compiled", device)


def documents(device):
    lengths = torch.tensor([1500, 900, 600, 400, 300, 200, 100, 60, 36])
    packed = torch.arange(len(lengths)).repeat_interleave(lengths)
    contenders = {"plain SDPA": plain} | {kind: ours(kind, device, documents=packed) for kind in ("rope", "t5")}
    show_backward("Nine documents, forward + backward", contenders, 4096, 5, device)


def peak(kind, tokens, mode, device):
    """Megabytes above the inputs. `mode` is "forward", "backward" for both passes, or "compiled" for both compiled."""
    grad = mode != "forward"
    tensors = inputs(tokens, device, grad)
    attention = ours(kind, device, hidden=torch.randn(1, tokens, HEADS * DIM, device=device))
    if mode == "compiled":
        attention = torch.compile(attention, fullgraph=True)
        with_backward(attention)(*tensors)  # the compiler's own memory is not attention's
        for tensor in tensors:
            tensor.grad = None
        forget_peak(device)
    before = resident_megabytes("VmRSS") if device == "cpu" else torch.cuda.memory_allocated() / 1e6
    with torch.set_grad_enabled(grad):
        out = attention(*tensors)
        if grad:
            out.sum().backward()
    highest = resident_megabytes() if device == "cpu" else torch.cuda.max_memory_allocated() / 1e6
    return highest - before


def memory(device):
    kinds = [kind for kind in ENCODINGS.kinds if kind not in ("learned", "sinusoidal")]  # in attention, as "none"
    show_memory("Forward", kinds, "forward", device, lengths=[32768])
    show_memory("Forward + backward", ("t5", "kerple-log", "fire"), "backward", device)


def repeat(times, action, *arguments):
    for _ in range(times):
        action(*arguments)


def most_keys_cached(attention, tensors, steps):
    cache = lg.Cache()
    most = 0
    for token in range(steps):
        attention(*(x[:, :, token : token + 1] for x in tensors), cache=cache)
        most = max(most, len(cache))
    return most


@torch.no_grad()
def windows(device):
    short, long = inputs(10_000, device), inputs(100_000, device)
    patterns = {"window 256": lg.pattern("window", size=256), "blockwise 256": lg.pattern("blockwise", block=256)}
    table = []
    for name, pattern in patterns.items():
        for kind in ("rope", "alibi"):
            attention = ours(kind, device, pattern=pattern)
            # Ten short calls to each long one, so that both are exposed to the machine's noise as long.
            time = race({"short": partial(repeat, 10, attention, *short), "long": partial(attention, *long)}, 5)
            time["short"] /= 10
            cells = [f"{seconds * 1e3:,.0f} ms" for seconds in time.values()]
            ratio = f"{time['long'] / time['short']:.1f} ×"
            table.append([f"{name}, {kind}", *cells, ratio, str(most_keys_cached(attention, short, 1500))])
    print_table(["Forward", "10,000 tokens", "100,000 tokens", "ratio", "most keys cached in 1,500 steps"], table)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (forward, peers, backward, rows, compiled, documents, memory, windows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peak", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.peak:
        kind, tokens, mode = arguments.peak
        print(peak(kind, int(tokens), mode, arguments.device))
    else:
        print_machine(arguments.device)
        for part in arguments.parts:
            parts[part](arguments.device)
