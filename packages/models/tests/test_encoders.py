import numpy as np
import pytest
import torch

from kinoloom.models import HashedTextEncoder, PCACodec


@pytest.fixture
def videos():
    coarse = torch.rand(24, 3, 4, 5, 5, generator=torch.Generator().manual_seed(0)) - 0.5
    return torch.nn.functional.interpolate(coarse, (9, 16, 16), mode="trilinear")


def fitted(videos, channels, stride=(4, 4, 4)):
    codec = PCACodec(channels, stride)
    codec.fit(videos.split(5))
    return codec


def test_first_frame_error_is_the_least_that_numpy_finds(videos):
    codec = fitted(videos, 6)
    error = (codec.decode(codec.encode(videos)) - videos)[:, :, 0].square().sum()
    patches = (
        videos[:, :, 0]
        .double()
        .numpy()
        .reshape(24, 3, 4, 4, 4, 4)
        .transpose(0, 2, 4, 1, 3, 5)
        .reshape(-1, 48)
    )
    singular = np.linalg.svd(patches - patches.mean(0), compute_uv=False)
    assert error == pytest.approx(np.square(singular[6:]).sum(), rel=1e-3)


def test_all_channels_lose_nothing(videos):
    codec = fitted(videos, 48, (1, 4, 4))
    torch.testing.assert_close(codec.decode(codec.encode(videos)), videos, atol=1e-4, rtol=0)


def test_codec_is_causal_with_unit_variance(videos):
    codec = fitted(videos, 8)
    latents = codec.encode(videos)
    assert latents.shape == (24, 8, 3, 4, 4)
    assert latents.square().mean() == pytest.approx(1, abs=0.01)
    for frames, kept in ((1, 1), (5, 2)):
        torch.testing.assert_close(codec.encode(videos[:, :, :frames]), latents[:, :, :kept])
        torch.testing.assert_close(codec.decode(latents[:, :, :kept]), codec.decode(latents)[:, :, :frames])


def test_a_video_that_never_changes_gives_finite_latents():
    still = torch.full((2, 3, 5, 8, 8), 0.25)
    codec = fitted(still, 4)
    torch.testing.assert_close(codec.decode(codec.encode(still)), still)


def test_frames_are_never_dropped_in_silence(videos):
    with pytest.raises(ValueError, match=r"8 frames.*1 \+ 4k"):
        fitted(videos, 4).encode(videos[:, :, :8])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("then " * 15 + "left", "then " * 15 + "right"),
        ("then " * 300 + "red on blue", "then " * 300 + "blue on red"),
        ("then " * 15, "then " * 16),
        ("move by -5", "move by 5"),
        ("turn ←", "turn →"),
        ("दिन", "दान"),
    ],
)
def test_different_instructions_get_different_embeddings(one, other):
    first, second = HashedTextEncoder().encode([one, other])
    assert (first - second).abs().max() > 0.05 and second.abs().max() < 20
    assert torch.equal(*HashedTextEncoder(whole=False).encode([one, other]))


def test_an_instruction_that_fits_is_embedded_as_by_the_first_release():
    prompts = ["Put the red-hot block, gently, in tray 2.", "", "cup \ud83d"]
    assert torch.equal(HashedTextEncoder().encode(prompts), HashedTextEncoder(whole=False).encode(prompts))


def test_text_tells_words_and_their_order_apart():
    prompts = ["red on blue", "Red, on BLUE!", "blue on red", "", "拿起杯子", "word " * 50]
    plain, shouted, swapped, empty, chinese, long = HashedTextEncoder(32, 8).encode(prompts)
    assert torch.equal(plain, shouted)
    assert sorted(plain.tolist()) != sorted(swapped.tolist())
    assert [int(rows.any(1).sum()) for rows in (plain, empty, chinese, long)] == [4, 1, 5, 8]
