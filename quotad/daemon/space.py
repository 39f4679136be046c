"""Holding `limits.disk_space`. Each call waits for a file system, so make them on the janitor."""

from collections import defaultdict
from contextlib import suppress

from quotad.kernel import workspaces
from quotad.policy.units import describe
from quotad.store.sandbox_record import SandboxRecord

_FIX = "mount a volume of at most that size there, or mount its file system (ext4 or XFS) with prjquota"


class Space:
    def __init__(self) -> None:
        # By project, then by sandbox. Sandboxes whose workspaces overlap share the lowest of their limits.
        self._limits: defaultdict[int, dict[str, int]] = defaultdict(dict)

    def hold(self, record: SandboxRecord, limit: int | None) -> tuple[str | None, bool]:
        """Why the limit cannot be held, if it cannot; and whether the quota had to be changed."""
        workspace = record.workspace
        if limit is None:
            self.release(record)
            return None, False
        if record.pod:
            return "a pod has no one folder to cap; use budgets.disk_written, and an ephemeral-storage limit", False
        if workspace is None:
            return "the sandbox has no workspace that quotad knows of; name its folder with --workspace", False
        folder = next(iter(workspace.folders))
        try:
            if (size := workspaces.volume_size(workspace)) and size <= limit:
                self.release(record)
                return None, False
            if not workspaces.has_project_quotas(workspace):
                return f"nothing caps {folder} at {describe('disk_space', limit)}; {_FIX}", False
            if record.runtime == "process" and not (record.launched or workspace.in_user_namespace):
                return (
                    "a file's owner can take it out of a project quota, unless it is in a user namespace; "
                    f"give the sandbox one, or mount a volume of at most that size at {folder}"
                ), False
            if (moved := not workspaces.is_in_its_project(workspace)) or workspace.project is None:
                self.release(record)
                workspace.project = workspaces.join_project(workspace, self._limits)
            self._limits[workspace.project][record.id] = limit
            return None, workspaces.hold_quota(workspace, min(self._limits[workspace.project].values())) or moved
        except OSError as error:
            return f"{folder} cannot be given a quota: {error.strerror}; {_FIX}", False

    def release(self, record: SandboxRecord) -> None:
        if (workspace := record.workspace) and (project := workspace.project):
            self._limits[project].pop(record.id, None)
            remaining = min(self._limits[project].values(), default=None)
            if remaining is None:
                del self._limits[project]
            # A runtime removes a container's layer with the container.
            with suppress(OSError):
                workspaces.hold_quota(workspace, remaining)
