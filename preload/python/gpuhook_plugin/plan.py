"""The container's plan, from the file that `GPUHOOK_PLAN` names."""

from __future__ import annotations

import json
import os
from typing import Any, Sequence

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Plan:
    """A plan that cannot be read is empty: it confirms no link and corrects no memory."""

    def __init__(self) -> None:
        path = os.environ.get("GPUHOOK_PLAN", "")
        self.folder = os.path.dirname(path)
        try:
            with open(path, encoding="utf-8") as file:
                fields = json.load(file)
        except (OSError, ValueError):
            fields = None
        self._fields: dict[str, Any] = fields if isinstance(fields, dict) else {}

    def _objects(self, name: str) -> list[dict[str, Any]]:
        value = self._fields.get(name)
        return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

    def applied(self, rule: str) -> bool:
        return any(item.get("rule") == rule and item.get("outcome") == "applied" for item in self._objects("decisions"))

    def has_vendor(self, vendor: str) -> bool:
        return any(device.get("vendor") == vendor for device in self._objects("devices"))

    def doubt(self, groups: Sequence[Sequence[int]]) -> str | None:
        """Why one of these groups of GPU numbers may not be a full mesh, or None if each is one."""
        if self._fields.get("order_known") is not True:
            return "the plan does not say which GPU has which number"
        planned = self._fields.get("visibility")
        for name in _VISIBILITY:
            if os.environ.get(name) != (planned.get(name) if isinstance(planned, dict) else None):
                return f"{name} changed after the container started"
        for group in groups:
            for source in group:
                for target in group:
                    if source != target and not self._has_peer_access(source, target):
                        return f"peer access from GPU {source} to GPU {target} is not confirmed"
        return None

    def _has_peer_access(self, source: int, target: int) -> bool:
        try:
            return min(source, target) >= 0 and self._fields["peer_access"][source][target] is True
        except (LookupError, TypeError):
            return False
