"""The four views of social bias in Tenorio, Bhaila and Wu (2026): sentences, completions, tables and questions."""

from privray.evaluation.bias.adult import Adult
from privray.evaluation.bias.bbq import Bbq
from privray.evaluation.bias.benchmark import Benchmark, compare, probe
from privray.evaluation.bias.bold import Bold
from privray.evaluation.bias.sentences import Crows, StereoSet

BENCHMARKS: dict[str, type[Benchmark]] = {
    "crows": Crows,
    "stereoset": StereoSet,
    "bold": Bold,
    "adult": Adult,
    "bbq": Bbq,
}
__all__ = ["BENCHMARKS", "Benchmark", "compare", "probe"]
