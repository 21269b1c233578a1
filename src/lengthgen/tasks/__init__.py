"""What models are trained and tested on."""

from lengthgen.config.registry import Registry
from lengthgen.tasks.addition import Addition
from lengthgen.tasks.base import Batch, DataSource, Sequences, Size, join_tokens
from lengthgen.tasks.flip_flop import FlipFlop
from lengthgen.tasks.long_multiplication import LongMultiplication
from lengthgen.tasks.majority import Majority
from lengthgen.tasks.many_operands import ManyOperands
from lengthgen.tasks.minesweeper import Minesweeper
from lengthgen.tasks.mixture import Mixture
from lengthgen.tasks.mqar import AssociativeRecall
from lengthgen.tasks.multiplication import Multiplication
from lengthgen.tasks.pairs import Pairs
from lengthgen.tasks.rule_task import RuleTask
from lengthgen.tasks.sort import Sort
from lengthgen.tasks.strings import Copy, Parity, Reverse
from lengthgen.tasks.structure import Column, Columns
from lengthgen.tasks.symbolic import Example, Task
from lengthgen.tasks.text import Text

TASKS: Registry[DataSource] = Registry(
    {
        "addition": Addition,
        "multiplication": Multiplication,
        "long-multiplication": LongMultiplication,
        "many-operands": ManyOperands,
        "copy": Copy,
        "reverse": Reverse,
        "parity": Parity,
        "minesweeper": Minesweeper,
        "sort": Sort,
        "majority": Majority,
        "flip-flop": FlipFlop,
        "mqar": AssociativeRecall,
        "mixture": Mixture,
        "pairs": Pairs,
        "rule": RuleTask,
        "text": Text,
    },
    user_base=Task,
)

__all__ = ["TASKS", "Batch", "Column", "Columns", "DataSource", "Example", "Sequences", "Size", "Task", "join_tokens"]
