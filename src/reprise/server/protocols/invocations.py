"""/invocations: SageMaker's one route for both chats and completions."""

from reprise.server.http.errors import parsed
from reprise.server.http.json_io import json_router
from reprise.server.http.reply import Reply
from reprise.server.protocols.body import Object
from reprise.server.protocols.chat import ChatBody, create_chat_completion
from reprise.server.protocols.completions import CompletionBody, create_completion
from reprise.server.service import ServiceDep

router = json_router()


@router.post("/invocations")
def invoke(fields: Object, service: ServiceDep) -> Reply:
    if "messages" in fields:
        as_chat = service.as_if("/v1/chat/completions", fields)
        return create_chat_completion(parsed(ChatBody, fields), as_chat)
    return create_completion(
        parsed(CompletionBody, fields), service.as_if("/v1/completions", fields)
    )
