"""The sequence lengths at which a model starts to compute something else."""

from typing import Any

TRAINED = "original_max_position_embeddings"


def rope_sections(config: Any) -> list[dict[str, Any]]:
    """RoPE's settings, of which a model has one section, or one for each type of layer."""
    whole = getattr(config, "rope_parameters", None) or {}
    return [it for it in whole.values() if isinstance(it, dict)] or [whole]


def rope_switches(model: Any) -> set[int]:
    """The lengths past which `longrope` turns every token by other angles, the earlier ones too."""
    sections = rope_sections(model.config.get_text_config(decoder=True))
    return {section[TRAINED] for section in sections if section.get("rope_type") == "longrope"}


def changes(model: Any) -> list[int]:
    """Its windows, its RoPE switches, and the length past which it scales its queries."""
    config = model.config.get_text_config(decoder=True)
    kinds = getattr(config, "layer_types", None)
    found = rope_switches(model)
    found |= {it[TRAINED] for it in rope_sections(config) if it.get("llama_4_scaling_beta")}
    if not kinds or "sliding_attention" in kinds:
        found.add(getattr(config, "sliding_window", None) or 0)
    return sorted(found - {0})


def positions(model: Any) -> int:
    """The most tokens that a sequence may have."""
    config = model.config.get_text_config(decoder=True)
    return int(config.max_position_embeddings)


def well_past(length: int) -> int:
    """A prompt this long has enough tokens beyond `length` for a mistake there to show."""
    return length + min(max(length // 2, 32), 1024)
