"""The Agents SDK and LangChain, each in a conversation with a tool that moves between two routers."""

import agents
import openai
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

QUESTION, RESULT, FOLLOW_UP = "What is the weather in Paris?", "It is sunny.", "And in Rome?"


class AgentsSdk:
    def __init__(self, model, key, tool, tool_choice):
        self.last_id, self.prompt_tokens = None, []
        self._model, self._key, self._may_call = model, key, False

        async def call(_, arguments):
            self._may_call = False
            return RESULT

        # A small model would go on calling a tool for as long as it has one.
        function = agents.FunctionTool(tool["name"], "", tool["parameters"], call, is_enabled=lambda *_: self._may_call)
        settings = agents.ModelSettings(tool_choice=tool_choice, temperature=0, max_tokens=40)
        self._agent = agents.Agent(name="helper", instructions="Be brief.", tools=[function], model_settings=settings)
        agents.set_tracing_disabled(True)

    async def begin(self, router):
        await self._ask(router, QUESTION, streams=False)

    async def go_on(self, router):
        await self._ask(router, FOLLOW_UP, streams=True)

    async def _ask(self, router, text, streams):
        self._may_call = True
        options = {"previous_response_id": self.last_id, "auto_previous_response_id": True}
        async with router.openai(self._key) as client:
            agent = self._agent.clone(model=agents.OpenAIResponsesModel(self._model, client))
            if streams:
                result = agents.Runner.run_streamed(agent, text, **options)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, text, **options)
        self.last_id = result.last_response_id
        self.prompt_tokens += [each.usage.input_tokens for each in result.raw_responses]


class LangChain:
    def __init__(self, model, key, tool, tool_choice):
        self._options = {"model": model, "api_key": key, "temperature": 0, "max_tokens": 40, "max_retries": 0}
        self._tool, self._tool_choice, self._messages = tool | {"description": ""}, tool_choice, []
        self.last_id, self.prompt_tokens = None, []

    async def begin(self, router):
        await self._ask(router, QUESTION)

    async def go_on(self, router):
        await self._ask(router, FOLLOW_UP)

    async def _ask(self, router, text):
        chat = ChatOpenAI(base_url=f"{router.url()}/v1", use_previous_response_id=True, **self._options)
        calling = chat.bind_tools([self._tool], tool_choice=self._tool_choice, strict=True)
        reply = await self._send(calling, HumanMessage(text))
        assert len(reply.tool_calls) == 1, reply
        await self._send(chat, ToolMessage(RESULT, tool_call_id=reply.tool_calls[0]["id"]))

    async def _send(self, chat, message):
        self._messages += [message, reply := await chat.ainvoke([*self._messages, message])]
        self.last_id = reply.response_metadata["id"]
        self.prompt_tokens.append(reply.usage_metadata["input_tokens"])
        return reply


async def converse(first, second, restart, model, key, tool, tool_choice=None):
    """Returns the input items of each conversation's last response."""
    talks, histories = [kind(model, key, tool, tool_choice) for kind in (AgentsSdk, LangChain)], []
    for talk in talks:
        await talk.begin(first)
    await restart()
    async with first.openai(key) as client:
        for talk in talks:
            await talk.go_on(second)
            last = await client.responses.retrieve(talk.last_id)
            items = [each async for each in client.responses.input_items.list(last.id, order="asc", limit=3)]
            calls = [each.call_id for each in items if each.type == "function_call"]
            assert len(calls) == 2 and last.previous_response_id, items
            assert [(each.call_id, each.output) for each in items if each.type == "function_call_output"] == [
                (call, RESULT) for call in calls
            ]
            assert [each.content[0].text for each in items if getattr(each, "role", "") == "user"] == [
                QUESTION,
                FOLLOW_UP,
            ]
            # The engine has read as much as it does when it is sent everything.
            whole = [each.to_dict() for each in items]
            instructions = "Be brief." if isinstance(talk, AgentsSdk) else openai.omit
            stateless = await client.responses.create(
                model=model, input=whole, instructions=instructions, max_output_tokens=1, store=False
            )
            assert stateless.usage.input_tokens == talk.prompt_tokens[3] > talk.prompt_tokens[1], talk.prompt_tokens
            histories.append(items)
    return histories
