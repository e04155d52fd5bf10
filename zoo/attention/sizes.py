"""Rules that derive a variant's default widths from the model's size, and check given ones."""

from zoo.attention.rope import require_even
from zoo.attention.site import Site
from zoo.errors import ZooError, require_positive


def option(name: str, given: int | None, default: int, section: str = "attention_args") -> int:
    """A size from the recipe, which must be positive, or its default."""
    require_positive(**{f"{section}.{name}": given})
    return default if given is None else given


def multiple_of_8(width: float) -> int:
    """The nearest one, since matrix units run fastest on such widths."""
    return max(8, round(width / 8) * 8)


def key_heads(site: Site, given: int | None, name: str = "kv_heads") -> int:
    """By default, the largest divisor of the number of heads up to a quarter of it."""
    divisors = (n for n in range(1, site.n_heads // 4 + 1) if site.n_heads % n == 0)
    count = option(name, given, max(divisors, default=1))
    if site.n_heads % count:
        raise ZooError(f"attention_args.{name} ({count}) must divide n_heads ({site.n_heads}).")
    return count


def rotary_width(site: Site, given: int | None) -> int:
    """By default, half a head, rounded down to a whole number of pairs."""
    width = option("rope_dim", given, max(2, site.head_dim // 4 * 2))
    require_even("attention_args.rope_dim", width)
    return width
