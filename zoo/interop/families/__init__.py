"""Read and write the models of the transformers library. Start with `family`.

A family is one `model_type`, described by a table that `reading` and `writing` both follow. "Ours"
means the zoo's names throughout, and "theirs" those of transformers.

Many other model types have the same tensor names and differ only in their code, so a type is read
only if it is known to compute what the zoo does.
"""

from zoo.interop.families.deepseek import DEEPSEEK_V3, DEEPSEEK_V32
from zoo.interop.families.hybrids import KIMI_LINEAR, QWEN3_5
from zoo.interop.families.llama import LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3

# The plainest first. `qwen2` precedes `llama`, which needs a bias of zeros on the output too.
FAMILIES = {
    family.name: family
    for family in (
        *(QWEN2, LLAMA, MISTRAL, QWEN3, SMOLLM3, QWEN3_5),
        *(DEEPSEEK_V3, DEEPSEEK_V32, KIMI_LINEAR),
    )
}
