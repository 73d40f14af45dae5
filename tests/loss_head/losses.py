"""Losses as people write them, of a student's logits ``s`` and a teacher's ``t``."""

import math

import torch
import torch.nn.functional as F
from support import tokens
from torch.distributions import Categorical, kl_divergence

# A whole number of vectors, which `logaddexp` and `lerp` need.
VOCABULARY = 2048
BATCH = tokens(3, 171, VOCABULARY)
LOGIT_BYTES = 4 * BATCH.numel() * VOCABULARY
# A prompt in each sequence is left out; or most tokens, as in masked language modelling.
MASK = torch.arange(171) >= torch.tensor([[20], [75], [3]])
SPARSE = BATCH % 7 == 0
WEIGHTS = (BATCH % 5) / 4


def flat(x):
    return x.reshape(-1, x.shape[-1])


def picked(scores, labels=None):
    return scores.gather(-1, (BATCH if labels is None else labels).unsqueeze(-1)).squeeze(-1)


def kl(s, t, **settings):
    target = t.log_softmax(-1) if settings.get("log_target") else t.softmax(-1)
    return F.kl_div(s.log_softmax(-1), target, **{"reduction": "batchmean", **settings})


def hinton(s, t):
    return 0.5 * 4 * kl(s / 2, t / 2) + 0.5 * F.cross_entropy(flat(s), BATCH.flatten())


def by_hand(s, t):
    return (t.softmax(-1) * (t.log_softmax(-1) - s.log_softmax(-1))).sum(-1)


def guarded(s, t):
    """As torchtune's and MiniLLM's."""
    terms = F.softmax(t, -1, dtype=torch.float32) * F.log_softmax(s, -1, dtype=torch.float32)
    return -(terms.masked_fill(torch.isinf(s), 0).sum(-1) * MASK).sum() / MASK.sum()


def with_where(s, t):
    p = t.softmax(-1)
    terms = p * ((p + 1e-9).log() - s.softmax(-1).clamp(min=1e-9).log())
    return torch.where(p > 1e-4, terms, torch.zeros_like(terms)).sum(-1).mean()


def jensen_shannon(s, t):
    p, q = s.softmax(-1), t.softmax(-1)
    log_m = (0.5 * (p + q)).log()
    return 0.5 * sum(F.kl_div(log_m, each, reduction="batchmean") for each in (p, q))


def mixed(mix):
    """As TRL's generalised Jensen-Shannon."""

    def loss(s, t):
        log_p, log_q = (s / 0.9).log_softmax(-1), (t / 0.9).log_softmax(-1)
        log_m = mix(log_p, log_q)
        of_p, of_q = (F.kl_div(log_m, x, reduction="none", log_target=True) for x in (log_p, log_q))
        return (0.3 * of_q + 0.7 * of_p)[MASK].sum() / MASK.sum()

    return loss


def top_of_teacher(s, t):
    values, classes = t.topk(8)
    return -(values.softmax(-1) * s.log_softmax(-1).gather(-1, classes)).sum(-1).mean()


def selected(s, t):
    """As DistilBERT's."""
    mask = MASK.unsqueeze(-1).expand_as(s)
    return kl(*(x.masked_select(mask).view(-1, VOCABULARY) for x in (s, t)))


def zeroed(s, t):
    terms = kl(s, t, reduction="none")
    terms[~MASK] = 0
    return terms.sum()


DISTILLATION = {
    "batchmean": kl,
    "sum": lambda s, t: kl(s, t, reduction="sum"),
    "mean": lambda s, t: kl(s, t, reduction="mean"),
    "none": lambda s, t: (kl(s, t, reduction="none").sum(-1) * WEIGHTS).mean(),
    "log_target": lambda s, t: kl(s, t, log_target=True),
    "reverse": lambda s, t: kl(t, s, log_target=True),
    "shifted": lambda s, t: kl(s[:, :-1], t[:, :-1]),
    "hinton": hinton,
    "soft targets": lambda s, t: F.cross_entropy(flat(s), flat(t).softmax(-1)),
    "soft targets, smoothed": lambda s, t: F.cross_entropy(
        flat(s), flat(t).softmax(-1), torch.linspace(1, 2, VOCABULARY), label_smoothing=0.1
    ),
    "soft targets, per token": lambda s, t: (
        F.cross_entropy(flat(s), flat(t).softmax(-1), reduction="none") @ WEIGHTS.flatten().to(s)
    ),
    "by hand": lambda s, t: by_hand(s, t).mean(),
    "guarded": guarded,
    "where": with_where,
    "weighted terms": lambda s, t: (kl(s, t, reduction="none") * WEIGHTS[..., None]).sum(),
    "per sequence": lambda s, t: kl(s, t, reduction="none").sum((1, 2)).square().mean(),
    "masked rows": lambda s, t: kl(s[MASK], t[MASK]),
    "few rows": lambda s, t: kl(flat(s)[SPARSE.flatten()], flat(t)[SPARSE.flatten()]),
    "masked_select": selected,
    "zeroed": zeroed,
    "jensen-shannon": jensen_shannon,
    "stacked mixture": mixed(
        lambda p, q: torch.logsumexp(torch.stack([p + math.log(0.7), q + math.log(0.3)]), dim=0)
    ),
    "logaddexp": mixed(lambda p, q: torch.logaddexp(p + math.log(0.7), q + math.log(0.3))),
    "lerp": mixed(lambda p, q: torch.lerp(p.exp(), q.exp(), 0.3).log()),
    "top of the teacher": top_of_teacher,
    "distributions": lambda s, t: kl_divergence(*(Categorical(logits=x) for x in (t, s))).mean(),
    "squared error": lambda s, t: (s - t).square().mean(),
    "total variation": lambda s, t: (s.softmax(-1) - t.softmax(-1)).abs().sum(-1).mean(),
}


def policy(distribution):
    return -(distribution.log_prob(BATCH) * WEIGHTS).mean() - 0.01 * distribution.entropy().mean()


def each_sequence(s):
    for row, temperature in enumerate((0.5, 1.0, 2.0)):
        s[row].div_(temperature)
    return picked(s.log_softmax(-1)).mean()


def slice_in_place(s):
    s = s[:, :-1]
    s /= 0.7
    return picked(s[:, 40:].log_softmax(-1), BATCH[:, 41:]).mean()


def assigned(s):
    s[:, 30:] = s[:, 30:] / 0.7
    s[..., 2000:] = -1e4
    return picked(s.log_softmax(-1), BATCH % 2000).mean()


def one_hot(s):
    targets = torch.full_like(flat(s), 1e-5).scatter_(1, BATCH.view(-1, 1), 0.9)
    return -(targets * flat(s).log_softmax(-1)).sum(-1).mean()


ALONE = {
    "categorical": lambda s: policy(Categorical(logits=s)),
    "categorical of probabilities": lambda s: policy(Categorical(s.softmax(-1))),
    "entropy": lambda s: (s.logsumexp(-1) - (s.softmax(-1) * s).sum(-1)).mean(),
    "entr": lambda s: torch.special.entr(s.softmax(-1)).sum(),
    "masked labels": lambda s: F.cross_entropy(s[SPARSE], BATCH[SPARSE]),
    "indexed": lambda s: flat(s).log_softmax(-1)[torch.arange(513), BATCH.flatten()].mean(),
    "take_along_dim": lambda s: s.log_softmax(-1).take_along_dim(BATCH[..., None], -1).mean(),
    "smoothed by hand": lambda s: -(picked(p := s.log_softmax(-1)) + 0.1 * p.mean(-1)).mean(),
    "one hot": one_hot,
    "margin": lambda s: (s.topk(2).values.sum(-1) + s.max(-1).values - picked(s)).mean(),
    "view in place": lambda s: picked(flat(s).div_(0.7).log_softmax(-1), BATCH.flatten()).mean(),
    "slice in place": slice_in_place,
    "per token in place": lambda s: picked(s.div_(1 + WEIGHTS[..., None]).log_softmax(-1)).mean(),
    "each sequence": each_sequence,
    "assigned": assigned,
    "banned": lambda s: picked(s.masked_fill_(torch.arange(VOCABULARY) < 9, -9).softmax(-1)).sum(),
}
