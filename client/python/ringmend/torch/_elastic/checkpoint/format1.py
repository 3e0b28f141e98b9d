"""Reads a checkpoint of format 1. Its only checksums are those of the zip file of each chunk."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ringmend.torch._elastic.checkpoint.checksums import DamageError
from ringmend.torch._elastic.checkpoint.source import CheckpointSource, Record
from ringmend.torch._state import generators
from ringmend.torch._state.chunks import check_tiling
from ringmend.torch._state.encoder import AlreadyEncoded, Encoder, Json, tensor_nodes
from ringmend.torch._state.optimizers import encode_optimizer
from ringmend.torch._state.reader import OWN, SHARED
from ringmend.torch._state.registry import GLOBAL_GENERATOR

_KINDS = ("ringmend.tensor", "ringmend.dtensor", "ringmend.array")


class Format1Source(CheckpointSource):
    records_switches = False

    def _record_of(self, place: list[Any]) -> Record:
        rank, start, length = place
        return Record(f"__{int(rank)}_0.distcp", int(start), int(length))

    def file_sizes(self) -> dict[str, int]:
        sizes = {f"__{rank}_0.distcp": 0 for rank in range(self.size)}
        for record in set(self._records.values()):
            sizes[record.file] = sizes.get(record.file, 0) + record.length
        return sizes

    def verify(self, rank: int = 0, size: int = 1) -> None:
        """The index has no checksum, so it is compared with the files and with itself."""
        try:
            if not 0 < self.size <= len(self._records):
                raise ValueError(f"the index has {self.size} ranks")
            super().verify(rank, size)
            check_tiling(self._records)
            for each in range(self.size)[rank::size]:
                for node in tensor_nodes(
                    [*self.documents([SHARED.format(each), OWN.format(each)]).values()]
                ):
                    if node["tensor"] not in self.chunks:
                        raise ValueError(f"the index lacks {node['tensor']}")
        except (OSError, MemoryError, DamageError):
            raise
        except Exception as error:  # Neither zipfile nor torch.load has one type for damage.
            raise DamageError(f"{type(error).__name__}: {error}") from error

    def _verify_file(self, name: str) -> None:
        for chunk, record in self._records.items():
            if record.file != name:
                continue
            if record.start < 0 or record.start + record.length > self._folder.sizes[name]:
                raise DamageError(f"the index puts {chunk.key} outside {name}")
            data = self._bytes_of(record)
            try:
                with zipfile.ZipFile(io.BytesIO(data)) as archive:
                    for member in archive.infolist():
                        if member.CRC:  # torch.serialization.set_crc32_options can turn them off.
                            archive.read(member)
                tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            except MemoryError:
                raise
            except Exception as error:
                raise DamageError(f"{chunk.key} in {name} cannot be read: {error}") from error
            if (tensor.dtype, tensor.shape) != (chunk.torch_dtype, chunk.sizes):
                raise DamageError(f"{name} does not hold {chunk.key}")

    def _bytes_of(self, record: Record) -> bytes:
        name = f"{self._folder.name}/{record.file}"
        return self._storage.read(name, record.start, record.start + record.length)

    def documents(self, keys: Iterable[str]) -> dict[str, Json]:
        """In the form of the current format."""
        documents = {}
        for key in keys:
            rank = int(key.rpartition(".")[2])
            own = self._stored(OWN.format(rank))
            if key == OWN.format(rank):
                documents[key] = _own_document(own)
            else:
                documents[key] = self._shared_document(self._stored(key), [*own["objects"]])
        return documents

    def _stored(self, key: str) -> Any:
        stream = io.BytesIO(self.read_bytes([key])[key])
        return self._with_nodes(torch.load(stream, map_location="cpu", weights_only=True))

    def _with_nodes(self, value: Any) -> Any:
        """Replaces each text that stands for a tensor."""
        if isinstance(value, dict):
            for key, child in value.items():
                value[key] = self._with_nodes(child)
        elif type(value) in (list, tuple):
            return type(value)(map(self._with_nodes, value))
        elif isinstance(value, str) and value.startswith(tuple(f"{kind}:" for kind in _KINDS)):
            return AlreadyEncoded(self._node_of(*value.split(":", 1)))
        return value

    def _node_of(self, kind: str, key: str) -> Json:
        node: dict[str, Json] = {"tensor": key}
        if key not in self.chunks:
            raise ValueError(f"the index lacks {key}")
        chunk = self.chunks[key][0]
        if kind == "ringmend.dtensor":  # Its placements were not recorded.
            node["sharding"] = {"mesh": [], "names": [], "placements": []}
        if kind == "ringmend.array":
            return {"array": node, "dtype": np.dtype(chunk.dtype).str, "shape": list(chunk.shape)}
        return node

    def _shared_document(self, states: Mapping[str, Any], names: list[str]) -> Json:
        encoder = Encoder()
        modules, optimizers = [], []
        for name, state in states.items():
            if not isinstance(state.get("param_groups"), list):
                entries = [[key, encoder.encode(x, f"{name}.{key}")] for key, x in state.items()]
                modules.append([name, {"entries": entries, "buffers": []}])
                continue
            keys = [key for group in state["param_groups"] for key in group["params"]]
            positions = {key: position for position, key in enumerate(keys)}
            for group in state["param_groups"]:
                group["params"] = [positions[key] for key in group["params"]]
            state["state"] = {positions.get(key, key): x for key, x in state["state"].items()}
            document = encode_optimizer(encoder, name, state, keys)
            for row in document["by_parameter"]:  # A parameter was sharded if its state was.
                row[2] = next(filter(None, (x.get("sharding") for x in tensor_nodes(row[1]))), None)
            optimizers.append([name, {**document, "prefix": None}])
        return {
            "modules": modules,
            "optimizers": optimizers,
            "tensors": [[key, {"tensor": key}] for key in self.chunks if "." not in key],
            "names": names,
            "switches": [],
            "changed": [],
            "notes": {"samplers": [], "keeps_whole_order": True},
        }


def _own_document(stored: Mapping[str, Any]) -> Json:
    encoder = Encoder()
    objects = [[name, {"state": encoder.encode(x, name)}] for name, x in stored["objects"].items()]
    states = {
        GLOBAL_GENERATOR.format(name): ["", generators.state_to_json(_generator_state(name, state))]
        for name, state in stored["generators"].items()
    }
    return {"objects": objects, "generators": states}


def _generator_state(name: str, stored: Any) -> Any:
    def array(text: str, dtype: str) -> Any:
        return np.frombuffer(bytearray.fromhex(text), dtype)

    if name == "python":
        return stored[0], tuple(array(stored[1], "<u4").tolist()), stored[2]
    if name == "numpy":
        kind, keys, position, has_gauss, gauss = stored
        state = {"key": array(keys, "<u4"), "pos": position}
        return {"bit_generator": kind, "state": state, "has_gauss": has_gauss, "gauss": gauss}
    return torch.from_numpy(array(stored, "u1"))
