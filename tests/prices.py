"""Fixed prices, so that a plan that goes by time is the same on every run and machine."""

from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.offload.links import FolderLink
from recomp_plugin.planning.cache import PlanCache

BYTES_A_SECOND, FLOPS_A_SECOND, HOST_SECONDS = 8e9, 5e10, 5e-6


def fix_a_fast_host(setattr):
    """Beside a GPU, so that plans go by the device's time however busy this machine is."""
    reprice = PlanCache.reprice
    setattr("recomp_plugin.step.step.plain_call_seconds", lambda: 1e-7)
    setattr(PlanCache, "reprice", lambda self, _: reprice(self, 2e-7))


def fix_prices(setattr=setattr):
    """On a CPU. The simulated GPU's own times are a model already."""
    reprice, facts = PlanCache.reprice, FolderLink.facts

    def price(self, work, spare_bytes):
        rate = {True: FLOPS_A_SECOND / 10, False: FLOPS_A_SECOND}
        return [
            max(moved / BYTES_A_SECOND, flops / rate[dtype is None])
            for moved, flops, dtype, _ in work
        ]

    def link_facts(self):
        measured = facts(self)
        return measured._replace(bytes_per_second=bool(measured.bytes_per_second) * 1e9)

    setattr(Cpu, "price", price)
    setattr(FolderLink, "facts", link_facts)
    setattr(PlanCache, "reprice", lambda self, _: reprice(self, HOST_SECONDS))
