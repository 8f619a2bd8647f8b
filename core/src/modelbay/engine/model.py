"""A model that is loaded and running."""

import weakref

from modelbay.engine.budget import Budget
from modelbay.engine.loop import Loop
from modelbay.engine.options import Options
from modelbay.engine.pages import PagePool
from modelbay.engine.sampling import Sampling
from modelbay.engine.scheduler import Scheduler
from modelbay.errors import RequestError
from modelbay.pipeline.prepare import free_memory, prepare
from modelbay.pipeline.source import ModelName, Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.runtime.runner import Runner
from modelbay.target import usable_cores


class LoadedModel:
    def __init__(self, name: ModelName, options: Options) -> None:
        self.options = options
        self.threads = options.threads or usable_cores()
        source = Source.open(name, options.plugin).fetched(weights=False)
        # The quick steps come first, so that a fault in them costs no conversion.
        self.tokenizer = tokenizer_of(source, options.conv_template)
        self.sampling = Sampling.from_checkpoint(source.folder.settings("generation_config.json"))
        prepared = prepare(source, options.quantization, options.device, self.threads)
        self.source, self.manifest = prepared.source, prepared.library.manifest
        self.name, self.vocab_size = source.name, source.config.vocab_size

        free = free_memory() - self.manifest.weight_bytes
        self.budget = Budget.plan(options, self.source.config, self.manifest.page_bytes, free)
        runner = Runner(
            self.manifest,
            prepared.library.folder,
            prepared.weights,
            self.vocab_size,
            self.budget.pages,
        )
        scheduler = Scheduler(
            runner,
            PagePool(self.budget.pages, self.budget.idle_pages),
            options.max_num_sequence,
            options.prefill_chunk_size,
            self.manifest.plugin,
        )
        self.loop = Loop(scheduler, self.threads)
        self.close = weakref.finalize(self, self.loop.close)

    @property
    def takes_pictures(self) -> bool:
        return self.manifest.picture is not None

    def check_takes_pictures(self) -> None:
        if not self.takes_pictures:
            raise RequestError(
                f"{self.name} is a text model and takes no pictures. Leave them out, or choose "
                "a vision model.",
                param="messages",
            )

    def check_length(self, tokens: int, reply: bool, param: str) -> None:
        """Refuse a prompt that is empty, or leaves no room for a `reply`."""
        if tokens == 0:
            raise RequestError("The prompt is empty. Give it at least one token.", param=param)
        if tokens + reply > self.budget.context:
            raise RequestError(
                f"The prompt has {tokens} tokens, but the context holds {self.budget.context}, "
                "the reply included. Shorten the prompt, or choose a larger context_window_size "
                "if the model allows it.",
                param=param,
                code="context_length_exceeded",
            )

    def check_ids(self, ids: list[int], param: str) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"The token id {token} is out of range: this model's ids run from 0 to "
                    f"{self.vocab_size - 1}. Use the model's own tokenizer.",
                    param=param,
                )
