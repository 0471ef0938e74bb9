"""The stages of a run whose tiles exchange their borders."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from add_package.errors import Malformed
from add_package.tiling.program import Program, Tile


class Stage(NamedTuple):
    """The layers between two exchanges. A barrier can only be the last of them."""

    program: Program
    # For each node of the program, the value that it is in the whole run.
    origins: tuple[int, ...]
    # Where each band's tiles begin, along the first axis of the grid.
    band_starts: tuple[int, ...]

    def band_of(self, tile: Tile) -> int:
        return bisect_right(self.band_starts, tile[0]) - 1


@dataclass(eq=False)
class Exchange:
    """A run in stages. The first computes nothing: its outputs are the run's inputs, in pieces."""

    stages: tuple[Stage, ...]
    # The values of the whole run that go to the master.
    outputs: tuple[int, ...]

    @property
    def bands(self) -> int:
        return len(self.stages[0].band_starts)

    @cached_property
    def barriers(self) -> int:
        """Counts the stages that end in a statistic of all tiles."""
        return sum(bool(stage.program.barriers) for stage in self.stages)

    def to_data(self) -> tuple[Any, ...]:
        """Returns plain values that can travel. Stages that repeat a program share it."""
        numbers = {p: n for n, p in enumerate(dict.fromkeys(s.program for s in self.stages))}
        stages = [(numbers[s.program], s.origins, s.band_starts) for s in self.stages]
        return [program.to_data() for program in numbers], stages, self.outputs

    @classmethod
    def from_data(cls, data: Any) -> "Exchange":
        """Rebuilds the stages from `to_data`'s values, or raises `Malformed`."""
        match data:
            case tuple(programs), tuple(stages), tuple(outputs) if stages:
                checked = map(Program.from_data, programs)
                found = {n: replace(program, inputs_wrap=True) for n, program in enumerate(checked)}
                return cls(tuple(_stage(found, fields) for fields in stages), outputs)
        raise Malformed("a payload is not a run in stages")


def _stage(programs: dict[int, Program], fields: Any) -> Stage:
    match fields:
        case int(number), tuple(origins), tuple(starts) if number in programs:
            if len(origins) == len(programs[number].graph):
                return Stage(programs[number], origins, starts)
    raise Malformed("a stage of a run makes no sense")
