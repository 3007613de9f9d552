"""Several models that share one budget."""

from collections.abc import Mapping

from torch import nn

from overspill._base.errors import ArgumentError


class _Group(nn.Module):
    pass


def members(module: nn.Module) -> list[nn.Module]:
    """The models that `as_module` was given."""
    if not isinstance(module, _Group):
        return [module]
    return [model for child in module.children() for model in members(child)]


def as_module(models: object) -> nn.Module:
    """One module that holds them all, by their keys, positions or component names."""
    if isinstance(models, nn.Module):
        return models
    if isinstance(components := getattr(models, "components", None), Mapping):
        named = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    elif isinstance(models, Mapping | list | tuple):
        named = dict(models if isinstance(models, Mapping) else enumerate(models))
    else:
        raise ArgumentError(
            "Expected a torch.nn.Module, a list or dictionary of them, or a diffusers pipeline, "
            f"not a {type(models).__name__}. For a checkpoint, use overspill.load."
        )
    if not named:
        raise ArgumentError(f"This {type(models).__name__} holds no model. Give at least one.")
    group = _Group()
    # Not add_module, which refuses names such as "eval" and "v1.5".
    group._modules.update({str(name): as_module(model) for name, model in named.items()})
    return group
