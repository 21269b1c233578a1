"""Carries an adaptation from its source to a tested folder."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from lengthgen.adaptation import page
from lengthgen.adaptation.chats import TEST_REQUESTS
from lengthgen.adaptation.estimate import estimate
from lengthgen.adaptation.exam import Exam
from lengthgen.adaptation.options import AdaptListener, AdaptOptions
from lengthgen.adaptation.result import RECORD, Adaptation
from lengthgen.adaptation.subject import Subject
from lengthgen.adaptation.training import AdaptationTrainer
from lengthgen.adaptation.work_folder import WorkFolder, require_same
from lengthgen.data.documents import locate
from lengthgen.devices import describe_hardware, find_devices, refusing_without_memory, without_denormals
from lengthgen.errors import InputError, require_extra
from lengthgen.pretrained.loading import auto_class, load_pretrained
from lengthgen.pretrained.model_card import short_name, write_card
from lengthgen.pretrained.model_info import causal_model, global_rope
from lengthgen.pretrained.saving import require_new_folder, save_checkpoint, staged
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.loading import library_versions
from lengthgen.report.kit.tables import duration
from lengthgen.store.adaptation_records import AdaptationRecord, Examinee, ReplyPair
from lengthgen.store.files import FORMAT, write_checked
from lengthgen.store.records import dump_record
from lengthgen.training.distributed import DistributedGroup


class AdaptationJob:
    """Checks everything when it is made, and writes nothing until `run`. Under torchrun every process makes one."""

    def __init__(self, name: str, options: AdaptOptions, out: Path, device: str, trust_code: bool) -> None:
        require_extra("transformers", "hf", "a pretrained model")
        self.out = out.expanduser().resolve()
        source = Path(name).expanduser()
        if source.is_dir() and self.out.is_relative_to(source.resolve()):
            raise InputError("lies in the source's folder, which is never written to", "out")
        self.is_finished = (self.out / RECORD).is_file()
        if not self.is_finished:
            require_new_folder(self.out)
        locate(options.text, Path())
        self.group = DistributedGroup()
        if DistributedGroup.is_launched():
            device = DistributedGroup.device(device)
            self.group = DistributedGroup.join(device)
        batch = options.batch or self.group.world_size
        with without_denormals():
            self.subject = Subject(name, options, find_devices(device)[0], trust_code)
        self.identity = self.subject.identity(batch)
        if self.is_finished:
            require_same(self.out, Adaptation(self.out).record.identity, self.identity)
        self.work = WorkFolder(self.out, self.identity)
        self.progress = self.work.progress()
        self.trainer = AdaptationTrainer(self.subject, batch, self.group)
        self.exam = Exam(self.subject)

    @property
    def notices(self) -> list[str]:
        """The notices that go into the folder. Those about the text name the user's files, so they are only shown."""
        notices = []
        if self.exam.repeats_text:
            notices.append("the held-out text is shorter than the long test, so it repeats there")
        if not self.subject.changes:
            notices.append(f"the config claims {self.subject.trained:,} tokens already, so it stays as it is")
        return notices

    def run(self, listener: AdaptListener, dry_run: bool = False) -> Adaptation | None:
        """Estimate, train, save and test. Only the main process returns the result, and a dry run has none."""
        if not self.group.is_main:
            listener = AdaptListener()
        with self._working(), ExitStack() as claims:
            try:
                if not self.is_finished:
                    self._announce(listener)
                if not (self.is_finished or dry_run):
                    self._train(claims, listener)
            finally:
                if self.group.world_size > 1:
                    self.group.leave()
            if dry_run or not self.group.is_main:
                return None
            if not self.is_finished:
                self._save_and_test(listener)
                self.work.clear()
        return Adaptation(self.out)

    def _train(self, claims: ExitStack, listener: AdaptListener) -> None:
        """The main process holds the work folder until `claims` closes."""
        if self.group.is_main:
            claims.enter_context(self.work.claimed())
            self.progress = self.work.progress()  # another command may have gone on since it was first read
        self.progress = self.group.broadcast(self.progress)
        self.trainer.train(self.work, self.progress, listener)

    def _announce(self, listener: AdaptListener) -> None:
        for notice in self.subject.texts.notices + self.notices:
            listener.notice(notice)
        if self.progress.step:
            listener.notice(f"resuming from step {self.progress.step:,}")
        cost = estimate(self.trainer, self.progress)
        listener.notice(
            f"this will take up to about {duration(cost.training_seconds)} to train and "
            f"{duration(cost.test_seconds)} to test, and about {cost.memory / 1e9:,.1f} GB of memory"
        )

    @contextmanager
    def _working(self) -> Iterator[None]:
        advice = "out of memory. Try --lora 32, a shorter --length or another --device."
        with without_denormals(), refusing_without_memory(advice), torch.enable_grad():
            yield

    def _save_and_test(self, listener: AdaptListener) -> None:
        subject = self.subject
        with staged(self.out) as folder:
            self.save(folder)
            del self.trainer
            before = self._test("source", subject.check, listener)
            del subject.model, subject.check  # two models may not fit in memory
            saved = causal_model(load_pretrained(str(folder), subject.device, subject.dtype, subject.trust_code)[0])
            after = self._test("adapted", SelfCheck(saved), listener)
            self.progress.replies = [ReplyPair(*row) for row in zip(TEST_REQUESTS, before, after, strict=False)]
            write_checked(folder / RECORD, dump_record(self._record(saved)))
            result = Adaptation(folder)
            page.publish(result)
            write_card(folder, subject.name, page.card(result, auto_class(saved.config).__name__))

    def save(self, folder: Path) -> None:
        """Add the training's changes to the source as it was saved, so that all else keeps its bits and its dtype."""
        subject = self.subject
        model, tokenizer = load_pretrained(subject.name, "cpu", "auto", subject.trust_code)
        causal = causal_model(model)
        for name, difference in self.trainer.student.differences():
            weight = causal.get_parameter(name)
            weight.data = (weight.float() + difference).to(weight.dtype)
        save_checkpoint(model, tokenizer, subject.name, subject.changes, subject.length, folder)

    def _test(self, examinee: Examinee, check: SelfCheck, listener: AdaptListener) -> list[str]:
        """Take and store the scores that are missing, and return the model's short replies."""
        progress = self.progress
        contexts = self.exam.contexts()
        done = sum(score.model == examinee for score in progress.scores)
        for length, number in contexts[done:]:
            share = len(progress.scores) / (2 * len(contexts))
            listener.update(f"testing the {examinee} model at {length:,}", share, None)
            started = time.perf_counter()
            progress.scores.append(self.exam.score(examinee, check, length, number))
            progress.test_seconds += time.perf_counter() - started
            if length == self.subject.length:
                self.work.save(progress)
        return self.exam.replies(check)

    def _record(self, saved: Any) -> AdaptationRecord:
        subject = self.subject
        return AdaptationRecord(
            format=FORMAT,
            source=short_name(subject.name),
            identity=self.identity,
            trained=subject.trained,
            short=subject.short,
            length=subject.length,
            rope_parameters=global_rope(saved.config.get_text_config()),
            chat=subject.writer.frame.is_chat,
            device=describe_hardware(torch.device(subject.device)),
            versions=library_versions(),
            notices=self.notices,
            progress=self.progress,
        )
