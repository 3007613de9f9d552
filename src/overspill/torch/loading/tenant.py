"""Making an offloaded model a tenant, or a part of the tenant that its process belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from overspill._base.errors import ArgumentError
from overspill._base.sizes import Size
from overspill.quota.lease import QuotaLease
from overspill.quota.protocol import CPU
from overspill.quota.tenancy import TenantOptions
from overspill.torch.loading.settings import Settings


@contextmanager
def leased(
    settings: Settings, quota: Size | None = None, name: str | None = None
) -> Iterator[Settings]:
    """The lease ends here unless a space took it."""
    lease = _lease(settings, TenantOptions(quota, name))
    try:
        yield replace(settings, lease=lease)
    finally:
        if lease:
            lease.close_unless_attached()


def _lease(settings: Settings, tenant_options: TenantOptions) -> QuotaLease | None:
    if tenant_options.needs_daemon and settings.only_weights:
        raise ArgumentError("A quota is for all that the model takes. Drop only_weights=True.")
    if settings.device.type == CPU:
        return tenant_options.open_lease(CPU)
    uuid = torch.cuda.get_device_properties(settings.device).uuid
    return tenant_options.open_lease(f"GPU-{uuid}")
