import torch

from benchmarks.mix_and_match import sweep


def test_sweeps_sample_from_the_energy_whatever_the_proposals_favour():
    torch.manual_seed(0)
    energies = torch.tensor([[0.0, 1.5, 0.5], [2.0, 0.2, 1.0], [0.7, 2.5, 0.0]])
    by_other_token = torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.2, 0.3], [0.3, 0.5, 0.2]]).log()
    tokens, visits = torch.zeros(2, dtype=torch.long), torch.zeros(3, 3)
    for _ in range(6000):
        tokens = sweep(
            tokens,
            [0, 1],
            lambda text: float(energies[text[0], text[1]]),
            lambda text, position: by_other_token[text[1 - position]],
        )
        visits[tokens[0], tokens[1]] += 1
    torch.testing.assert_close((visits / 6000).flatten(), (-energies).flatten().softmax(0), atol=0.03, rtol=0)
