"""The table that maps one model type's config and tensors to the zoo's, in both directions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.errors import ZooError, require_positive
from zoo.interop.families import rotary
from zoo.interop.families.links import Link, renamed, within

Config = dict[str, Any]
Settings = dict[str, Any]  # of one layer, by their dotted names under `model`

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SIZES = {  # our setting: their key
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 10_000.0}
_PLAIN = {"output_gate": False, "sink": False, "rope": True}
_FEED_FORWARD = {"gate": "gate_proj", "up": "up_proj", "output": "down_proj"}
_NORMS = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}


@dataclass(frozen=True)
class LayerType:
    """One of the `layer_types` of a config.

    Args:
        fixed: The settings that such a layer always has, `attention` among them.
        keys: The others, as our setting: their key. A key may hold a list, by layer.
        links: Its attention's tensors, named from the block.
    """

    fixed: Settings
    keys: Mapping[str, str]
    links: Callable[[Config], list[Link]]


@dataclass(frozen=True)
class Family:
    """A `model_type`.

    Args:
        name: The model type.
        model_class: The name of its class in transformers.
        layer_types: Its kinds of layer, by their name in `layer_types`.
        defaults: What transformers assumes for an absent key.
        on_read: Derives the keys that the table names but a config may leave implicit.
        on_write: Gives the keys to write beyond the table's. None that starts with `_` is written.
        supported: The keys of `obstacles.FEATURES` that this family can express.
        ties: Whether transformers obeys `tie_word_embeddings`.
        norms: Makes the links of the blocks' norms and the final norm.
        aliases: Patterns in tensors' names, and what to read them as.
        ignored: A pattern for the tensors that play no part in the logits of text.
    """

    name: str
    model_class: str
    layer_types: Mapping[str, LayerType]
    defaults: Config
    on_read: Callable[[Config], Config]
    on_write: Callable[[Config], Config]
    supported: tuple[str, ...] = ()
    ties: bool = True
    norms: Callable[[Mapping[str, str]], list[Link]] = renamed
    aliases: Mapping[str, str] = field(default_factory=dict)
    ignored: str = r".*rotary_emb\.inv_freq"  # old files hold what the config implies

    def with_defaults(self, config: Config) -> Config:
        """Keys that start with `_` are dropped: the zoo derives those, and no file may set them."""
        given = {key: value for key, value in config.items() if not key.startswith("_")}
        return _DEFAULTS | self.defaults | given

    def resolved(self, config: Config) -> Config:
        """The config with every default and derived key, as `settings` and `links` need it."""
        config = self.with_defaults(config)
        require_positive(num_hidden_layers=config["num_hidden_layers"])
        config |= self.on_read(config)
        config["tie_word_embeddings"] = self.ties and bool(config["tie_word_embeddings"])
        types, count = config["layer_types"], config["num_hidden_layers"]
        if len(types) != count:
            raise ZooError(f"layer_types has {len(types)} entries, for {count} layers.")
        for name in types:
            if name not in self.layer_types:
                raise ZooError(f"{self.name} has no layer of type '{name}' (layer_types).")
        return config

    def settings(self, config: Config) -> list[Settings]:
        """What each layer of a resolved config computes."""
        layers = []
        for index, name in enumerate(config["layer_types"]):
            kind, settings = self.layer_types[name], dict(_PLAIN)
            for ours, theirs in (SIZES | dict(kind.keys)).items():
                value = config[theirs]
                if value is None and ours in SIZES:
                    raise KeyError(theirs)
                settings[ours] = value[index] if isinstance(value, list) else value
            settings |= kind.fixed
            if settings["rope"]:
                settings |= rotary.settings(config)
            layers.append({key: value for key, value in settings.items() if value is not None})
        return layers

    def config(self, layers: list[Settings]) -> Config:
        """The family's nearest config to these layers. `settings` tells whether it is exact."""
        types = [self._nearest_type(layer) for layer in layers]
        config: Config = {"architectures": [self.model_class], "model_type": self.name}
        for layer, name in zip(layers, types, strict=True):
            for ours, theirs in (SIZES | dict(self.layer_types[name].keys)).items():
                if ours in layer:
                    config.setdefault(theirs, layer[ours])
        if rotated := [layer for layer in layers if layer["rope"]]:
            config |= rotary.config(rotated[0]["rope_base"], rotated[0].get("rope_scaling"))
        config |= {"layer_types": types, "_rotated": [layer["rope"] for layer in layers]}
        config |= self.on_write(config)
        if len(self.layer_types) == 1:  # AutoConfig would take a `mistral` for another type
            del config["layer_types"]
        return {key: value for key, value in config.items() if not key.startswith("_")}

    def has_variants_of(self, layers: list[Settings]) -> bool:
        variants = {kind.fixed["attention"] for kind in self.layer_types.values()}
        return all(layer["attention"] in variants for layer in layers)

    def links(self, config: Config) -> list[Link]:
        """A link for every tensor of a resolved config. Their names lack the `model.` prefix."""
        links = [*renamed({"embedding": "embed_tokens"}), *self.norms({"norm": "norm"})]
        if not config["tie_word_embeddings"]:
            links += renamed({"head": "lm_head"})
        shared = [*self.norms(_NORMS), *within("ffn", "mlp", renamed(_FEED_FORWARD))]
        for index, name in enumerate(config["layer_types"]):
            block = [*shared, *self.layer_types[name].links(config)]
            links += within(f"blocks.{index}", f"layers.{index}", block)
        return links

    def _nearest_type(self, layer: Settings) -> str:
        def distance(name: str) -> tuple[bool, bool]:
            kind = self.layer_types[name]
            windowed = "window" in kind.keys
            return kind.fixed["attention"] != layer["attention"], windowed != ("window" in layer)

        return min(self.layer_types, key=distance)
