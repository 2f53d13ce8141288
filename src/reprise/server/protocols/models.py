"""/v1/models: what this server offers."""

from datetime import UTC, datetime

from fastapi import APIRouter

from reprise.server.protocols.body import Object
from reprise.server.service import BaseService, BaseServiceDep, ModelCard

router = APIRouter()


@router.get("/v1/models")
def list_models(service: BaseServiceDep) -> Object:
    """With the fields of both OpenAI's protocol and Anthropic's."""
    cards = service.cards()
    page = {"has_more": False, "first_id": cards[0].name, "last_id": cards[-1].name}
    return {"object": "list", "data": [_described(card, service) for card in cards]} | page


@router.get("/v1/models/{name:path}")
def get_model(name: str, service: BaseServiceDep) -> Object:
    return _described(service.card(name), service)


def _described(card: ModelCard, service: BaseService) -> Object:
    return {
        "id": card.name,
        "object": "model",
        "created": int(service.started),
        "owned_by": "reprise",
        "root": card.root,
        "parent": card.parent,
        "max_model_len": card.max_model_len,
        "type": "model",
        "display_name": card.name,
        "created_at": datetime.fromtimestamp(int(service.started), UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card.max_model_len - (card.task == "generate"),
    }
