"""Each example reaches the figure that docs/examples.md states."""

import numpy as np
import pytest

from examples import (
    char_lstm,
    diffusion,
    gan,
    gpt,
    neural_ode,
    physics_informed,
    residual_cnn,
    tabular,
    transformer,
    vae,
    variable_length,
)


@pytest.mark.slow
def test_the_residual_cnn_reads_mnist(real_data):
    real_data("mnist")
    assert residual_cnn.main()["accuracy"] >= 0.99


def test_the_lstm_predicts_characters():
    figures = char_lstm.main()
    assert figures["bits_per_character"] < 2.4
    words, known = figures["sample"].split(), set(char_lstm.help_text().split())
    assert sum(word in known for word in words) > len(words) / 3


def test_the_transformer_sorts():
    assert transformer.main()["wholly_sorted"] >= 0.97


def test_the_gpt_spells_backwards(capsys):
    figures = gpt.main()
    assert figures["spelt_right"] >= 0.98 and figures["sample"][5:9] == figures["sample"][3::-1]
    # Of a line's nine targets, three are letters that no model can foresee.
    assert figures["loss"] == pytest.approx(3 * np.log(8) / 9, abs=0.02)
    assert "step 200: loss" in capsys.readouterr().out


def test_the_vae_finds_the_distribution():
    figures = vae.main()
    assert figures["nats_from_perfect"] < 0.05 and figures["covariance_error"] < 0.05


def test_the_diffusion_model_draws_the_ring_better_with_its_averaged_weights():
    figures = diffusion.main()
    assert figures["off_the_ring"] < 0.01 and figures["off_the_ring"] < figures["without_averaging"]
    assert figures["emptiest_eighth"] > 0.1


def test_the_neural_ode_finds_the_equation():
    assert neural_ode.main()["slope_error"] < 0.15


def test_the_network_solves_the_equation():
    assert physics_informed.main()["largest_error"] < 0.01


def test_the_gan_matches_the_distribution():
    figures = gan.main()
    assert figures["mean_error"] < 0.1 and figures["covariance_error"] < 0.1


def test_sequences_of_any_length_are_classified():
    assert variable_length.main()["accuracy"] >= 0.98


def test_rare_faults_are_found_and_training_stops_early():
    figures = tabular.main()
    assert figures["faulty_recall"] >= 0.8 and figures["sound_recall"] >= 0.8
    assert figures["epochs"] < 100
