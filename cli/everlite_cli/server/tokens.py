"""/tokenize and /detokenize. They take and give the field names of both vLLM and llama.cpp."""

import everlite
from everlite_cli.server.bodies import Fields, Json, validated
from everlite_cli.server.errors import ApiError
from everlite_cli.server.openai_chat import ChatBody


class TokenizeBody(Fields, extra="allow"):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    content: str | None = None  # llama.cpp's name, which has the other default
    add_special: bool = False

    def tokens(self, model: everlite.Model) -> list[int]:
        if self.prompt is not None:
            return model.tokenizer.encode(self.prompt, self.add_special_tokens)
        if self.content is not None:
            return model.tokenizer.encode(self.content, self.add_special)
        if "messages" not in (self.model_extra or {}):
            raise ApiError(400, "the body needs a prompt, content or messages", "prompt")
        return chat_tokens(model, validated(ChatBody, self.model_extra or {}))


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: list[int]

    def reply(self, model: everlite.Model) -> Json:
        text = model.tokenizer.decode(self.tokens, skip_special_tokens=False)
        return {"prompt": text, "content": text}


def chat_tokens(model: everlite.Model, chat: ChatBody) -> list[int]:
    return model.encode_prompt(chat.prompt, **chat.options())


def tokenizer_info(model: everlite.Model) -> Json:
    template = model.tokenizer.template
    return {**template.special_tokens, "chat_template": template.source}
