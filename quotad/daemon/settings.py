"""Node settings: from `QUOTAD_*` variables, then the settings file, then the secrets folder."""

import hashlib
import os
import re
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from socket import gethostname
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, IPvAnyAddress, ValidationError
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from quotad import paths
from quotad.actions import built_in
from quotad.actions.http import HttpAction
from quotad.alerts import AnyReceiver
from quotad.credentials import AnyIssuer
from quotad.errors import BadInput
from quotad.gateway.upstreams import DeclaredUpstream
from quotad.kernel.layout import MAX_ACCOUNTS
from quotad.kernel.pool import Pool
from quotad.kubernetes.settings import Kubernetes
from quotad.outbound.secrets import Secret
from quotad.page.settings import PageSettings
from quotad.policy.addresses import Network
from quotad.policy.base import AnyCase, Duration, Identifier
from quotad.policy.document import Document, explain_error, parse_document, read_bounded
from quotad.policy.network import parse_listen

_DEFAULT_FILE = Path("/etc/quotad/settings.yaml")


def _split_commas(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _unless_off(value: object) -> object:
    return None if str(value).strip().lower() == "off" else value


def _parse_listen(value: Any) -> tuple[str, int] | None:
    return None if _unless_off(value) is None else parse_listen(value)


def _check_pool(network: Network) -> Network:
    if network.num_addresses < (256 if network.version == 4 else 2**32):
        raise ValueError(f"{network} is too small; give at least a /24 for IPv4 and a /96 for IPv6")
    return network


def _check_lease(seconds: float) -> float:
    if seconds < 1:
        raise ValueError("a lease under 1s would lapse under load; write a value such as 2m")
    return seconds


def _check_action_name(name: str) -> str:
    if name in (built_in.RAISE_BUDGET, built_in.OPEN_DESTINATION, built_in.TOOL_CALL):
        raise ValueError("that action is built in; rename yours")
    return name.lower()


def _check_upstream_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", name) or name in {"v1", "mcp"}:
        raise ValueError("an upstream's name has letters, digits, _ and -, and is not v1 or mcp; rename it")
    return name


Addresses = Annotated[list[IPvAnyAddress], NoDecode, BeforeValidator(_split_commas)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="QUOTAD_", env_nested_delimiter="__", env_ignore_empty=True, hide_input_in_errors=True
    )

    state_dir: Annotated[Path, AfterValidator(Path.resolve)] = Path("/var/lib/quotad")
    admin_group: str | None = None
    metrics_listen: Annotated[tuple[str, int] | None, NoDecode, BeforeValidator(_parse_listen)] = Field(
        "127.0.0.1:9477", validate_default=True
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    lease: Annotated[Duration, AfterValidator(_check_lease)] = Field("2m", validate_default=True)
    max_sandboxes: Annotated[int, Field(ge=1, le=MAX_ACCOUNTS)] = 2000
    bpffs: Path = Path("/sys/fs/bpf")
    pool_ipv4: Annotated[IPv4Network, AfterValidator(_check_pool)] = IPv4Network("10.213.0.0/16")
    pool_ipv6: Annotated[IPv6Network, AfterValidator(_check_pool)] = IPv6Network("fd71:756f:7461::/64")
    extra_metadata_addresses: Addresses = []
    resolvers: Addresses = []
    edge_uid: Annotated[int, Field(gt=0, lt=2**32 - 1)] = 60901
    start_edge: bool = True
    node_name: Annotated[Identifier, Field(default_factory=gethostname)]
    retention: Duration = Field("90d", validate_default=True)
    receivers: dict[Identifier, AnyReceiver] = {}
    issuers: dict[Identifier, AnyIssuer] = {}
    upstreams: dict[Annotated[str, AnyCase, AfterValidator(_check_upstream_name)], DeclaredUpstream] = {}
    actions: dict[Annotated[Identifier, AfterValidator(_check_action_name)], HttpAction] = {}
    approval_deadline: Duration = Field("15m", validate_default=True)
    page: PageSettings | None = None
    database_url: Annotated[Secret | None, NoDecode] = None
    revocation_deadline: Duration = Field("1m", validate_default=True)
    token_key: Annotated[Secret | None, NoDecode] = None
    drill_every: Annotated[Duration | None, BeforeValidator(_unless_off)] = Field("1h", validate_default=True)
    drill_folder: Path | None = None
    kubernetes: Kubernetes | None = None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The settings file comes in as keyword arguments, having been read like a policy.
        return env_settings, init_settings, file_secret_settings

    @cached_property
    def instance(self) -> str:
        """Names this daemon's table, pins and cgroup."""
        return hashlib.sha256(os.fsencode(self.state_dir)).hexdigest()[:8]

    @property
    def pool(self) -> Pool:
        return Pool(self.pool_ipv4, self.pool_ipv6)

    @property
    def socket(self) -> Path:
        return Path(paths.admin_socket())


def load_settings() -> Settings:
    given = os.environ.get("QUOTAD_SETTINGS_FILE")
    path = Path(given or _DEFAULT_FILE)
    document = Document(str(path), {}, {(): 1})
    if given or path.exists():
        document = parse_document(read_bounded(path), str(path))
    if not isinstance(document.data, dict) or any(key.startswith("_") for key in document.data):
        raise BadInput(f"{path}:1: expected `setting: value` pairs")
    try:
        return Settings(**document.data, _secrets_dir=os.environ.get("QUOTAD_SECRETS_DIR"))
    except SettingsError as error:
        raise BadInput(f"{error}; give it as JSON, or one key at a time as in QUOTAD_ISSUERS__VAULT__TOKEN") from None
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        if key in document.data and f"QUOTAD_{key.upper()}" not in os.environ:
            raise BadInput(document.explain(error, Settings)) from None
        raise BadInput(f"QUOTAD_{key.upper()}: {explain_error(error, Settings)}") from None
