"""Lightning's Trainer and Fabric, for a script that outlives its workers. See docs/trainers.md."""

from ringmend.lightning._fabric import Fabric
from ringmend.lightning._strategies import ModelParallelStrategy, RingmendStrategy
from ringmend.torch._trainers import elastic

__all__ = ["Fabric", "ModelParallelStrategy", "RingmendStrategy", "elastic"]
