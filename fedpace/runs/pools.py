"""Choosing the pool that a command's options ask for."""

from fedpace.common.environment import cores
from fedpace.common.errors import InputError
from fedpace.runs.pool import Pool
from fedpace.runs.ray_pool import RayPool
from fedpace.runs.worker_pool import WorkerPool
from fedpace.server.storage.run_record import Runtime


def pool_for(jobs: int | None, ray_address: str | None, at_sites: Runtime | None = None) -> Pool:
    """Return a pool at real sites, on a Ray cluster, or else on so many of this machine's cores."""
    if at_sites:
        from fedpace.runs.site_pool import SitePool

        return SitePool(at_sites)
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs = {jobs} must be at least 1.")
    if jobs and ray_address:
        raise InputError("A Ray cluster runs one job on each of its cores. Leave out --jobs.")
    return RayPool(ray_address) if ray_address else WorkerPool(jobs or cores())
