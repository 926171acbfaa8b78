"""The Realtime route, through the `openai` client."""


def connect(server, key="none", **options):
    client = server.client_with(key).with_options(websocket_base_url=server.url.replace("http", "ws") + "/v1")
    return client.realtime.connect(extra_query={"intent": "transcription"}, **options)


def until(connection, ending):
    events = [connection.recv()]
    while not events[-1].type.endswith(ending):
        assert events[-1].type != "error", events[-1]
        events.append(connection.recv())
    return events
