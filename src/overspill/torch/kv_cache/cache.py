"""This module defines `overspill.KVCache`."""

from typing import Any

from torch import nn
from transformers import DynamicCache

from overspill._base.errors import ArgumentError
from overspill.torch.kv_cache.paged_cache import begin_call, paging_of
from overspill.torch.module_wrappers import RUNTIMES


class _AnyPagedCache(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return bool(cls is KVCache and paging_of(instance)) or super().__instancecheck__(instance)


class KVCache(DynamicCache, metaclass=_AnyPagedCache):
    """A KVCache shares an offloaded transformers model's budget, and spills to the slow tier.

    An offloaded model uses one by itself. Make one to keep it from one `generate` to the next.
    Its type is exactly `DynamicCache`, and `isinstance(cache, KVCache)` says whether it is paged.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not KVCache:
            return super().__new__(cls)
        KVCache.__init__(cache := DynamicCache.__new__(DynamicCache), *args, **kwargs)  # type: ignore[arg-type]
        return cache

    def __init__(self, model: Any) -> None:
        if not hasattr(getattr(model, "config", None), "get_text_config"):
            raise ArgumentError(
                f"KVCache takes a transformers model, not a {type(model).__name__}. Give it the "
                "model that overspill.offload or overspill.load returned."
            )
        runtimes = map(RUNTIMES.get, model.modules() if isinstance(model, nn.Module) else ())
        if not (runtime := next((each for each in runtimes if each and each.pool.is_open), None)):
            raise ArgumentError(
                "KVCache shares a model's budget, and this model has none. Call overspill.offload "
                "on it first, without only_weights=True."
            )
        DynamicCache.__init__(self, config=model.config)
        begin_call(self, runtime.kv_pool, is_ours=True)
