"""The attention probe against transformers, and its fit against a known curve."""

import numpy as np
import pytest
from scipy import special

from jaxpo.context.pretrained import open_pretrained
from jaxpo.data.tokenizers import ByteTokenizer, load_tokenizer
from jaxpo.devices.mesh import make_mesh
from jaxpo.methods.papers.robustness.damping import Reading, read
from jaxpo.methods.papers.robustness.probe import fit_logistic, span_of
from jaxpo.models.architecture import Architecture, Model
from tests import helpers


def test_the_fit_recovers_a_threshold_and_stays_finite_when_the_kinds_separate():
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    slope, intercept = fit_logistic(x, rng.random(4000) < special.expit(10 * (x - 0.3)))
    assert slope == pytest.approx(10, rel=0.1) and -intercept / slope == pytest.approx(0.3, abs=0.02)
    slope, intercept = fit_logistic(x, x > 0.6)
    assert slope < 100 and -intercept / slope == pytest.approx(0.6, abs=0.01)


def test_a_span_is_the_fewest_tokens_that_cover_the_last_occurrence(smol):
    for tokenizer in (ByteTokenizer(), load_tokenizer(smol)):
        ids = tokenizer.encode("Ping 12. Café time. Ping 12. Bye", start=True)
        span = span_of("Ping 12.", ids, tokenizer)
        assert tokenizer.decode(ids[span.start : span.stop]).strip() == "Ping 12."
        assert tokenizer.decode(ids[span.stop :]) == " Bye" and span_of("Pong", ids, tokenizer) is None


@pytest.mark.parametrize(
    ("family", "mesh"), [("gemma2", {}), pytest.param("qwen3", helpers.CUBE, marks=pytest.mark.slow)]
)
def test_attention_and_its_damping_equal_transformers(tmp_path, family, mesh):
    torch = pytest.importorskip("torch")
    from tests.models.test_families import save_family, theirs

    pretrained, other = open_pretrained(str(save_family(tmp_path, family))), theirs(tmp_path)
    architecture = Architecture(pretrained.config, "float32", make_mesh(mesh), pretrained.stop_ids)
    model, context, span = Model(architecture, pretrained.weights.load(architecture)), (5, 17, 3, 99, 42, 8, 61), [3, 4]

    def run(ids, kept):
        def damp(module, args, given):
            bias = torch.zeros(len(ids), len(ids))
            bias[5:, span] = np.log(kept)
            return args, given | {"attention_mask": given["attention_mask"] + bias}

        held = [layer.self_attn.register_forward_pre_hook(damp, with_kwargs=True) for layer in other.model.layers[1:]]
        with torch.no_grad():
            result = other(torch.tensor([ids]), output_attentions=True, use_cache=False)
        for hook in held:
            hook.remove()
        return np.stack([layer[0, :, -1].mean(0) for layer in result.attentions]), int(result.logits[0, -1].argmax())

    for kept in (1.0, 0.05):
        weights, first = run(context, kept)
        action = first, run((*context, first), kept)[1]
        found, is_repeated = read(model, [Reading(context, a, span, kept) for a in (action, (first, action[1] ^ 1))])
        np.testing.assert_allclose(found[0][:, : len(context)], weights, atol=1e-5)
        assert is_repeated == [True, False]
    assert read(model, [Reading(context, action, span, 0.0)])[0][0][1:, span].max() == 0
