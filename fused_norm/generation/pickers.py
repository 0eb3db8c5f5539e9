"""Two ways to turn a step's scores into the next token, and to tell when all sequences have ended."""

from collections import deque
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from fused_norm.compat import dynamo
from fused_norm.generation.decoder import Decoder
from fused_norm.generation.replay import TURN, Replayed
from fused_norm.generation.request import Request

_OF_SCORES_ALONE = transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper, transformers.TopPLogitsWarper
_OF_THE_LENGTH = transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor
_CRITERIA = transformers.MaxLengthCriteria, transformers.EosTokenCriteria
_TIES = 64  # with the k-th score, which top-k keeps too
_ROOM = 4096  # tokens by which the record of them grows


class HostPicker:
    """For any processors, criteria and streamer. The GPU waits for it."""

    def __init__(self, request: Request, decoder: Decoder) -> None:
        self._request, self._decoder, self._tokens = request, decoder, request.prompt
        self._goes_on = self._tokens.new_ones(len(self._tokens), 1, dtype=torch.bool)
        self._pad = _pad_token(request, self._tokens.device)

    def pick(self) -> None:
        request = self._request
        scores = request.processors(self._tokens, self._decoder.scores.to(self._tokens.device, copy=True))
        with TURN:
            token = _picked(scores, request.config.do_sample)
        token = token if self._pad is None else torch.where(self._goes_on, token, self._pad)
        self._decoder.token.copy_(token)
        self._tokens = torch.cat([self._tokens, token], 1)
        if request.streamer is not None:
            request.streamer.put(token[:, 0].cpu())
        self._goes_on &= ~request.criteria(self._tokens, None)[:, None]

    def has_ended(self) -> bool:
        return not self._goes_on.any()

    def sequences(self) -> Tensor:
        return self._tokens


class _Progress(NamedTuple):
    """After one token."""

    goes_on: Tensor  # on its way to the host
    arrival: torch.cuda.Event | None
    length: int
    random_states: tuple[Tensor, Tensor]  # before its draw, and after


class DevicePicker:
    """The host learns of the end one token late, and so never keeps the GPU waiting."""

    def __init__(self, request: Request, decoder: Decoder) -> None:
        self._request, self._decoder, self._length = request, decoder, request.prompt.shape[1]
        self._tokens = request.prompt.to(device := decoder.token.device, torch.long)
        self._place = torch.full((1,), self._length, device=device)
        self._goes_on = torch.ones_like(decoder.token, dtype=torch.bool)
        self._pad = _pad_token(request, device)
        ends = (each.eos_token_id for each in request.criteria if hasattr(each, "eos_token_id"))
        self._is_no_end = ~self._among(*ends)
        self._bans = {
            each: self._among(each.eos_token_id) for each in request.processors if type(each) in _OF_THE_LENGTH
        }
        self._progress: deque[_Progress] = deque()
        self._random = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    @staticmethod
    def can_serve(request: Request) -> bool:
        def is_known(processor: Any) -> bool:
            if type(processor) is transformers.RepetitionPenaltyLogitsProcessor:
                return processor.prompt_ignore_length is None
            return type(processor) in (*_OF_SCORES_ALONE, *_OF_THE_LENGTH)

        are_known = all(map(is_known, request.processors)) and all(type(each) in _CRITERIA for each in request.criteria)
        return are_known and request.streamer is None

    def pick(self) -> None:
        if self._length == self._tokens.shape[1]:
            # A repetition penalty reads all of it, so the free places repeat a token that is there anyway.
            room = self._tokens[:, :1].expand(-1, min(_ROOM, self._request.max_length - self._length))
            self._tokens, self._replayed = torch.cat([self._tokens, room], 1), Replayed(self._tokens.device)
        for processor, banned in self._bans.items():
            if self._length == max(_least_length(processor), self._request.prompt.shape[1]):
                banned.zero_()
        with TURN:
            before = self._random.get_state()
            self._replayed.run(self._advance)
            random_states = before, self._random.get_state()
        self._length += 1
        if self._pad is not None:
            goes_on = self._goes_on.to("cpu", non_blocking=True, copy=True)
            arrival = torch.cuda.current_stream().record_event() if self._goes_on.is_cuda else None
            self._progress.append(_Progress(goes_on, arrival, self._length, random_states))

    def has_ended(self) -> bool:
        """At a limit it waits for the last token too, since no surplus step may look up a position past the model's."""
        is_at_a_limit = self._length >= min(self._request.max_length, self._request.max_positions)
        while len(self._progress) > (not is_at_a_limit):
            earliest = self._progress.popleft()
            if earliest.arrival:
                earliest.arrival.synchronize()
            if not earliest.goes_on.any():
                self._go_back_to(earliest)
                return True
        return self._length >= self._request.max_length

    def sequences(self) -> Tensor:
        return self._tokens[:, : self._length].contiguous()

    def _go_back_to(self, progress: _Progress) -> None:
        """Gives back the surplus token's random numbers, unless another thread has drawn since."""
        self._length = progress.length
        with TURN:
            for before, after in (surplus.random_states for surplus in self._progress):
                if torch.equal(self._random.get_state(), after):
                    self._random.set_state(before)

    def _advance(self) -> None:
        picked, token = self._pick(), self._decoder.token
        if self._pad is None:
            token.copy_(picked)
        else:
            torch.where(self._goes_on, picked, self._pad, out=token)
            self._goes_on &= self._is_no_end.take(picked)
        self._tokens.index_copy_(1, self._place, token)
        self._place += 1

    def _pick(self) -> Tensor:
        """After top-k it goes on with a shortlist, since sorting a vocabulary takes a good part of a step."""
        scores, shortlist, processors = self._decoder.scores, None, self._request.processors
        for index, each in enumerate(processors):
            are_warpers = all(type(later) in _OF_SCORES_ALONE for later in processors[index:])
            if type(each) is transformers.TopKLogitsWarper and are_warpers and shortlist is None:
                scores, shortlist = scores.topk(min(each.top_k + _TIES, scores.shape[1]), sorted=False)
            scores = (
                scores.masked_fill_(self._bans[each], -torch.inf) if each in self._bans else each(self._tokens, scores)
            )
        if shortlist is None:
            return _picked(scores, self._request.config.do_sample)
        if self._request.config.do_sample:  # with the numbers that `multinomial` would draw for the vocabulary
            chances = scores.softmax(-1)
            dynamo.assert_on_device(chances.sum() > 0, "the probabilities of the next token hold NaN")
            scores = chances / torch.empty_like(self._decoder.scores).exponential_().gather(1, shortlist)
        return shortlist.gather(1, scores.argmax(-1, keepdim=True))

    def _among(self, *tokens: Tensor) -> Tensor:
        """For each token of the vocabulary."""
        vocabulary = torch.arange(self._decoder.scores.shape[1], device=self._decoder.scores.device)
        listed = [vocabulary[:0], *(each.to(vocabulary).flatten() for each in tokens)]
        return (vocabulary[:, None] == torch.cat(listed)).any(1)


def _picked(scores: Tensor, samples: bool) -> Tensor:
    return torch.multinomial(scores.softmax(-1), 1) if samples else scores.argmax(-1, keepdim=True)


def _pad_token(request: Request, device: torch.device) -> Tensor | None:
    """That follows a sequence's end, if a token can end it."""
    can_end = any(hasattr(each, "eos_token_id") for each in request.criteria)
    return request.config._pad_token_tensor.to(device) if can_end else None


def _least_length(processor: Any) -> int:
    if isinstance(processor, transformers.MinLengthLogitsProcessor):
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens
