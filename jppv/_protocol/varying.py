"""Inputs that vary over a grid of points."""

from typing import Any, NamedTuple

from jax import ShapeDtypeStruct

from jppv_kernels.pointwise import Axes, Shape, on_axes

Corner = tuple[slice, ...]  # a box of a grid


class Varying(NamedTuple):
    """Each array starts with those of the grid's axes that it varies along."""

    names: tuple[str, ...] = ()
    arrays: tuple[Any, ...] = ()
    axes: tuple[Axes, ...] = ()
    shape: Shape = ()

    def at(self, index: tuple[Any, ...] | None = None) -> dict[str, Any]:
        """Their values at one point; by default, the first."""
        index = index or (0,) * len(self.shape)
        return {name: x[on_axes(along, index)] for name, x, along in zip(self.names, self.arrays, self.axes)}

    def shapes(self, block: Shape) -> tuple[ShapeDtypeStruct, ...]:
        """Their shapes over a block of the grid."""
        pairs = zip(self.arrays, self.axes)
        return tuple(ShapeDtypeStruct(on_axes(along, block) + x.shape[len(along) :], x.dtype) for x, along in pairs)

    def cut(self, corner: Corner) -> "Varying":
        """The same inputs over a box of their grid."""
        arrays = tuple(x[on_axes(along, corner)] for x, along in zip(self.arrays, self.axes))
        return self._replace(arrays=arrays, shape=tuple(part.stop - part.start for part in corner))


ONE_POINT = Varying()


def rows(columns: dict[str, Any]) -> Varying:
    """Points that run along the first axis of these arrays. With none, there is one point."""
    count = len(next(iter(columns.values()), [0]))
    return Varying(tuple(columns), tuple(columns.values()), ((0,),) * len(columns), (count,))


def position_name(axis: int) -> str:
    """The input through which a model that was fitted over a grid learns the position along one axis."""
    return f"#{axis}"
