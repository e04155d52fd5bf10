"""How a matrix's rows divide into heads, each of which Muon orthogonalises on its own.

The widths are kept on the module, not on its weight, which FSDP2 and `to_empty` replace.
"""

from torch import Tensor, nn

from zoo.errors import ZooError

Widths = tuple[int, ...]
"""The widths of consecutive heads, repeated until the rows end. Empty if undivided."""

_KEPT_AS = "head_widths"


def by_head[Module: nn.Module](module: Module, *widths: int, weight: str = "weight") -> Module:
    """Say that a matrix gives heads of queries, keys or values, and return its module.

    Args:
        module: A linear layer, or any module that holds the matrix.
        widths: The rows in each head. They repeat until the rows end, so one width means equal
            heads, and `key_dim, value_dim` means each head's key and then its value.
        weight: The matrix's name in the module. Its last two axes are outputs and inputs.
    """
    rows = _matrix(module, weight).size(-2)
    if not widths or not all(isinstance(width, int) and width > 0 for width in widths):
        raise ZooError(f"by_head takes widths of 1 or more, as in by_head(q, 64), not {widths}.")
    if rows % sum(widths):
        raise ZooError(f"by_head: heads of {list(widths)} do not fill the matrix's {rows} rows.")
    return _declared(module, weight, widths)


def undivided[Module: nn.Module](module: Module, *, weight: str = "weight") -> Module:
    """Say that a matrix is one piece, as a gate or a down-projection is, and return its module."""
    _matrix(module, weight)
    return _declared(module, weight, ())


def divisions(root: nn.Module) -> dict[Tensor, Widths]:
    """The head widths declared under a module, except for matrices that no longer fit theirs."""
    return {
        matrix: widths
        for module in root.modules()
        for name, matrix in module.named_parameters(recurse=False)
        if (widths := getattr(module, _KEPT_AS, {}).get(name)) is not None
        and (not widths or (matrix.dim() > 1 and matrix.size(-2) % sum(widths) == 0))
    }


def _matrix(module: nn.Module, name: str) -> Tensor:
    if not isinstance(module, nn.Module):
        raise ZooError(
            f"by_head and undivided take a module, not a {type(module).__name__}. For a bare "
            'parameter, give its module and weight="its name".'
        )
    matrix = dict(module.named_parameters(recurse=False)).get(name)
    if matrix is None or matrix.dim() < 2:
        raise ZooError(f"{type(module).__name__} has no matrix of its own called '{name}'.")
    return matrix


def _declared[Module: nn.Module](module: Module, name: str, widths: Widths) -> Module:
    setattr(module, _KEPT_AS, getattr(module, _KEPT_AS, {}) | {name: widths})
    return module
