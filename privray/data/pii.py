"""Find personal details in English text with Presidio, and put their kind in their place."""

import logging
import re
from collections import Counter
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from privray.runtime.errors import InputError, first_line

# Presidio's kinds, as ours. Where two cover the same text, the earlier wins.
KINDS = {
    "SECRET": "SECRET",
    "EMAIL_ADDRESS": "EMAIL",
    "CREDIT_CARD": "CARD",
    **dict.fromkeys(("IBAN_CODE", "US_SSN", "CRYPTO", "ACCOUNT"), "ACCOUNT"),
    "IP_ADDRESS": "IP",
    "PHONE_NUMBER": "PHONE",
    "ADDRESS": "ADDRESS",
    "PERSON": "NAME",
}
_STREETS = (
    "Street|St|Avenue|Ave|Road|Rd|Boulevard|Blvd|Lane|Ln|Drive|Dr|Court|Ct|Place|Pl|Way|Terrace|Square|Close|Highway"
)
# Presidio has no recognizer for these. It matches with the `regex` package, whose \K drops what came before.
_PATTERNS = {
    "SECRET": [
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
        r"\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|AIza)(?=[\w-]*[\dA-Z])[\w-]{16,}",
        r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"(?i:(?:password|passwd|secret|token|api[ _-]?key)[\"']?(?: is:?| ?[:=]) ?[\"']?|\bbearer )"
        r"\K(?=[^\s\"']*[\d@#$%^&*])[^\s\"']{5,}[^\s\"'.,;]",
        r"://[^\s/:@]+:\K[^\s/@]+(?=@)",
    ],
    "ACCOUNT": [
        r"(?i:\b(?:account|acct|routing|passport|policy)\b(?: number| no\.?| id)?(?: is)?[ :#]*)"
        r"\K[A-Z]{0,3}\d[\d -]{4,}\d"
    ],
    "ADDRESS": [
        rf"\b\d{{1,5}}[A-Za-z]? (?:[A-Z\d][\w'.-]* ){{1,4}}(?i:{_STREETS})\b(?:\.?,? (?i:apt|suite|unit)\.? \w+)?"
        r"(?:\.?, (?:[A-Z][a-z]+,? ){1,3}(?:[A-Z]{2} \d{5}(?:-\d{4})?|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}))?",
        r"(?i:\bP\.? ?O\.? Box) \d+",
        # Streets go by hundreds of words. A state and a ZIP code mark the names and numbers before them, whichever.
        r"\b(?:[A-Z\d#][\w'.#-]{0,30},? ){0,9}(?:[A-Z][\w'.-]{1,30},|[ADF]PO) [A-Z]{2} \d{5}(?:-\d{4})?\b",
    ],
}
# Presidio's own pattern misses Mastercard's 2 series and cards of 12 or 19 digits. Its checksum still applies.
_CARD = r"\b(?:\d{12,19}|\d{4}(?:[ -]\d{4}){3}(?:[ -]\d{3})?)\b"
# spaCy needs about a gigabyte for each 100,000 characters.
_PIECES = re.compile(r"[\s\S]{1,20000}(?:\n|\Z)|[\s\S]{1,20000}\s|[\s\S]{1,20000}")


def require_detector(model: str) -> None:
    if not all(map(find_spec, ("presidio_analyzer", "datasketch"))):
        raise InputError("`scrub` needs the extra of that name: pip install 'privray[scrub]'")
    if not (Path(model).is_dir() or (model.isidentifier() and find_spec(model))):
        raise InputError(f"--spacy-model {model} is not installed; run `python -m spacy download {model}`")


class Detector:
    def __init__(self, model: str) -> None:
        import spacy
        import tldextract
        from presidio_analyzer import AnalyzerEngine, Pattern, PatternRecognizer
        from presidio_analyzer.nlp_engine import SpacyNlpEngine
        from presidio_analyzer.predefined_recognizers import CreditCardRecognizer

        # It would download a list of domain endings, and Presidio's log quotes the text.
        tldextract.extract = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)
        logging.getLogger("presidio-analyzer").disabled = True
        language = SpacyNlpEngine()
        try:
            # Names need the entity recognizer alone, which is a third of the work.
            language.nlp = {
                "en": spacy.load(model, exclude=["tagger", "parser", "senter", "attribute_ruler", "lemmatizer"])
            }
        except (OSError, ValueError) as error:
            raise InputError(f"--spacy-model {model} does not load: {first_line(error)}") from None
        pipeline = language.nlp["en"]
        if "tok2vec" in pipeline.pipe_names and not pipeline.get_pipe("tok2vec").listening_components:
            pipeline.disable_pipe("tok2vec")
        self._analyzer = AnalyzerEngine(nlp_engine=language, default_score_threshold=0.4)
        for kind, patterns in _PATTERNS.items():
            own = [Pattern(kind, pattern, 0.8) for pattern in patterns]
            self._analyzer.registry.add_recognizer(PatternRecognizer(kind, patterns=own, global_regex_flags=0))
        self._analyzer.registry.add_recognizer(CreditCardRecognizer([Pattern("CARD", _CARD, 0.3)]))
        # Preference data shows one text many times.
        self.scrub = lru_cache(1 << 14)(self._scrub)

    def spans(self, text: str) -> list[tuple[int, int, str]]:
        """Each detail's start, end and kind. Those that overlap are joined."""
        found = sorted(
            (piece.start() + one.start, -(piece.start() + one.end), list(KINDS).index(one.entity_type), one.entity_type)
            for piece in _PIECES.finditer(text)
            for one in self._analyzer.analyze(piece[0], "en", entities=list(KINDS))
        )
        spans: list[tuple[int, int, str]] = []
        for start, back, _, kind in found:
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(spans[-1][1], -back), spans[-1][2])
            else:
                spans.append((start, -back, KINDS[kind]))
        return spans

    def _scrub(self, text: str) -> tuple[str, Counter[str]]:
        spans = self.spans(text)
        for start, end, kind in reversed(spans):
            text = f"{text[:start]}<{kind}>{text[end:]}"
        return text, Counter(kind for _, _, kind in spans)
