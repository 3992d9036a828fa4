"""The labels of a NumPyro model's inputs: matching them to each other, and passing them on to the predictions."""

from collections.abc import Mapping
from typing import Any

from jppv._base.labels import Labels, in_order, index_of, storable
from .program import Program


def _rows(value: Any) -> Any:
    return value.index if hasattr(value, "iloc") else index_of(value, 0)


def matched(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """With the rows of inputs that are equally long and share labels in the order of the first of them."""
    found, firsts = dict(inputs), dict[str, Any]()
    for name, value in inputs.items():
        if (index := _rows(value)) is None:
            continue
        for first, order in firsts.items():
            if len(order) == len(index) and order.name == index.name and order.isin(index).any():
                numbered = hasattr(value, "iloc") and index_of(value, 0) is None and not index.equals(order)
                found[name] = in_order(
                    name, value.set_axis(list(index)) if numbered else value, (0,), order, f"`{first}`"
                )
                break
        else:
            firsts[name] = index
    return found


def plate_labels(program: Program) -> Labels:
    """The predictions' axes, by the names of their plates."""
    site = program.predicted
    plates = {len(site.whole) - site.event + axis: name for name, axis in site.plates}
    return Labels(tuple(storable(plates.get(i, f"{program.request.predict}_{i}")) for i in range(len(site.whole))))


def prediction_labels(program: Program, inputs: Mapping[str, Any], new: Mapping[str, Any] | None) -> Labels:
    """With the index of the inputs that hold the predictions' rows, if they have one and it is clear which they are."""
    plain, shape = plate_labels(program), program.predicted.whole
    given = new if new and any(getattr(x, "ndim", 0) or isinstance(x, list) for x in new.values()) else inputs
    indexes = [index for x in given.values() if (index := index_of(x, 0)) is not None and shape.count(len(index)) == 1]
    # A separate site may be as long as the data by chance.
    indexes = [index for index in indexes if new is not None or len(index) != program.observations]
    if not indexes or not all(index.equals(indexes[0]) for index in indexes):
        return plain
    dims, axis = list(plain.dims), shape.index(len(indexes[0]))
    dims[axis] = name = storable(str(indexes[0].name or dims[axis]))
    return Labels(tuple(dims), {name: ((name,), indexes[0].to_numpy())})
