"""Type aliases for the arguments of `fill` and `fill_from`."""

from collections.abc import Iterable, Sequence

from numpy.typing import ArrayLike

from hepunfold.typing import FilePath

# A number, a NumPy, masked or awkward array, or nested lists, which may contain None.
type ColumnLike = ArrayLike | Sequence[object]

# One column, a tuple with one for each axis, or None if every entry is missing on this side.
type AxisColumns = ColumnLike | tuple[ColumnLike, ...] | None

# The event numbers, or a tuple of columns that together identify an event, such as (run, event).
type EventColumns = ColumnLike | tuple[ColumnLike, ...]

# "file.root:tree" or a glob pattern, or several of them.
type TreeFiles = FilePath | Iterable[FilePath]

# One expression of branches, or a sequence with one for each axis.
type AxisExpressions = str | Sequence[str]

# The value of any expression argument of `fill_from`. A weight or a cut may be a constant.
type ExpressionSource = AxisExpressions | float | None
