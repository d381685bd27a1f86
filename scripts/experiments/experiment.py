"""The description of one experiment."""

from dataclasses import dataclass

THREE, FIVE = (0, 1, 2), (1, 2, 3, 4, 5)
#: Comparisons get the same CPU time, so that a method pays for its teacher passes and a network for its size.
#: They validate only at the end, which leaves that time to training.
EQUAL_BUDGET = {"train::trainer::max_cpu_minutes": 5, "train::handlers::0::validation_count": 1}
_DATA = {"acdc_ssl": "acdc", "camus_search": "camus", "camus_retrain": "camus", "mmwhs_ssl": "hvsmr"}


@dataclass(frozen=True)
class Experiment:
    title: str
    bundle: str
    settings: dict[str, object]
    overlays: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (0,)
    folds: tuple[int | None, ...] = (None,)
    start: str | None = None  # the experiment whose weights it starts from, which must have run
    data_directory: str | None = None  # below DATA. Default: the bundle's data set.

    @property
    def data(self) -> str:
        return self.data_directory or _DATA[self.bundle]
