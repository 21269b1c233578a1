"""Tasks for `discover` with few contexts, each a function from a generator and a length to a prompt and its answer."""

import json
import random
from itertools import accumulate
from string import ascii_lowercase

import numpy as np

from lengthgen.discovery.evidence import gather
from lengthgen.discovery.finding import find_rule


def word(rng, length, letters="abcde"):
    return "".join(rng.choices(letters, k=length))


def operands(rng, length, base):
    """Two numbers, the longer of which has `length` digits."""
    sizes = rng.sample([length, rng.randint(1, length)], 2)
    return [rng.randrange(base ** (size - 1) * (size > 1), base**size) for size in sizes]


def ternary_sum(rng, length):
    a, b = operands(rng, length, 3)
    return f"{np.base_repr(a, 3)} + {np.base_repr(b, 3)}", np.base_repr(a + b, 3)


def add_ternary(prompt):
    return np.base_repr(sum(int(text, 3) for text in prompt.split("+")), 3)


def ternary_difference(rng, length):
    b, a = sorted(operands(rng, length, 3))
    return f"{np.base_repr(a, 3)}-{np.base_repr(b, 3)}", np.base_repr(a - b, 3)


def difference_of_wide_numbers(rng, length):
    """The larger number nearly always has the full length, so its size seems fixed."""
    b, a = sorted(rng.randrange(8 ** max(length, 10)) for _ in range(2))
    return f"{a:o} - {b:o}", f"{a - b:o}"


def quotient(rng, length):
    a, b = max(operands(rng, length, 4)), rng.randint(1, 3)
    return f"{np.base_repr(a, 4)} / {b}", np.base_repr(a // b, 4)


def reverse(rng, length):
    return (text := word(rng, length)), text[::-1]


def running_parity(rng, length):
    return (bits := word(rng, length, "01")), "".join(str(total % 2) for total in accumulate(map(int, bits)))


def shout(rng, length):
    """Words around the field and the answer, and characters that the task's own tokens are named by."""
    text = word(rng, length, "αβ$→🙂")
    return f"say ({text}) loud", f"«{text.upper()}»"


def drop_the_first(rng, length):
    return (text := word(rng, length + 1)), text[1:]


def ligature(rng, length):
    """So few pairs show it that they could pass for mistakes."""
    return (text := word(rng, length, "abcdefghijklmnopqrst")), text.replace("th", "TH")


def snake_case(rng, length):
    """A few prompts start or end with a space."""
    return (text := word(rng, length, "abcde" * 25 + " ")), text.replace(" ", "_")


def after_a_word(rng, length):
    return f"abba{(text := word(rng, length))}", text[::-1]


def half(rng, length):
    """Only 0 and 1 give an answer that starts with 0."""
    number = rng.randrange(10 ** (length - 1) * (length > 1), 10**length)
    return str(number), f"{number // 2}.{5 * (number % 2)}"


def predecessor(rng, length):
    """Only a power of 10 has an answer that is shorter than its prompt."""
    number = rng.randrange(10 ** (length - 1), 10**length)
    return str(number), str(number - 1)


def swap_ie(rng, length):
    return (text := word(rng, length, ascii_lowercase)), text.replace("ie", "ei")


def bracket_depth(rng, length):
    """The depth after each bracket, from 0 to 9. Short prompts never stay at the cap."""
    text = word(rng, length, "()")
    depths = accumulate(text, lambda depth, sign: min(max(depth + (1 if sign == "(" else -1), 0), 9), initial=0)
    return text, "".join(map(str, depths))[1:]


def swap_ends(prompt):
    return prompt[-1] + prompt[1:-1] + prompt[0]


def sort(rng, length):
    return (text := word(rng, length, "0123456789")), "".join(sorted(text))


def draw(task, count, longest=10, seed=0):
    rng = random.Random(seed)
    return [task(rng, rng.randint(1, longest)) for _ in range(count)]


def find(pairs, oracle=None):
    return find_rule(gather((line, *pair, None) for line, pair in enumerate(pairs, 1)), oracle)


def follow(rule, prompt):
    """The rule's answer, or None if it leaves a context open."""
    written, ended = rule.write(rule.fields_of(prompt))
    return rule.alignment.form.read(written) if ended else None


def write_pairs(file, pairs):
    file.write_text("".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in pairs))
    return file
