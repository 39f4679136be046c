"""Credential issuers, one to a file."""

from typing import Annotated

from quotad.credentials.aws import Aws
from quotad.credentials.github import GitHub
from quotad.credentials.issuer import Issuer
from quotad.credentials.litellm import LiteLlm
from quotad.credentials.oauth import OAuth
from quotad.credentials.vault import Vault
from quotad.credentials.webhook import Webhook
from quotad.policy.base import by_kind

_KINDS = {
    "vault": Vault,
    "openbao": Vault,
    "aws": Aws,
    "github": GitHub,
    "litellm": LiteLlm,
    "oauth": OAuth,
    "webhook": Webhook,
}
AnyIssuer = Annotated[Issuer, by_kind(_KINDS)]
