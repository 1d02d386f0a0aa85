//! ggml's blocks, and the forms in which safetensors files hold them.

use opsel_ops::*;

fn noise(len: usize) -> Vec<u8> {
    (0..len as u32).map(|at| (at.wrapping_mul(at).wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

/// Four rows of two blocks. The top byte of each scale has its second bit cleared, so it is finite.
fn blocks(kind: GgmlType) -> GgmlWeight {
    let tops: &[usize] = match kind {
        GgmlType::Q4_1 | GgmlType::Q5_1 | GgmlType::Q4_K | GgmlType::Q5_K => &[1, 3],
        GgmlType::Q2_K => &[81, 83],
        GgmlType::Q3_K => &[109],
        GgmlType::Q6_K => &[209],
        GgmlType::MXFP4 => &[0],
        _ => &[1],
    };
    let mut bytes = noise(8 * kind.block_bytes());
    bytes.chunks_mut(kind.block_bytes()).for_each(|block| tops.iter().for_each(|&at| block[at] &= 0xbf));
    GgmlWeight::new(kind, Shape::new(4, 2 * kind.block_len()), Bytes::new(bytes)).unwrap()
}

fn values(weight: &GgmlWeight) -> Vec<f32> {
    HostWeight::Ggml(weight.clone()).floats()
}

/// The digests are of what `dequantize` of llama.cpp's Python package `gguf` gives for the same bytes.
#[test]
fn each_type_has_the_bits_that_ggml_gives_it() {
    use GgmlType::*;
    let digests = [
        (Q4_0, 0xef17_81d2),
        (Q4_1, 0x7faa_5608),
        (Q5_0, 0x3f95_5b27),
        (Q5_1, 0x5f83_bbe8),
        (Q8_0, 0xdaa6_2134),
        (Q4_K, 0xd5ae_b4a0),
        (Q5_K, 0xead2_0e5b),
        (Q6_K, 0x74e9_05b5),
        (Q2_K, 0xc621_7078),
        (Q3_K, 0x3826_4cae),
        (IQ4_NL, 0x2905_863c),
        (IQ4_XS, 0x194e_47ba),
        (MXFP4, 0x3458_be0f),
    ];
    assert!(digests.iter().map(|(kind, _)| kind).chain([&FP8]).eq(GgmlType::ALL));
    for (kind, expected) in digests {
        // Adding zero gives both zeros one sign.
        let mix = |digest: u32, value: &f32| digest.rotate_left(5).wrapping_add((value + 0.0).to_bits());
        assert_eq!(values(&blocks(kind)).iter().fold(0, mix), expected, "{kind}");
    }
}

#[test]
fn fp8_codes_are_e4m3_floats() {
    let levels = [0x00, 0x01, 0x07, 0x08, 0x38, 0xb9, 0x78, 0x7e, 0xfe].map(|code| GgmlType::FP8.level(code));
    assert_eq!(levels, [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, -1.125, 256.0, 448.0, -448.0]);
    assert!(GgmlType::FP8.level(0x7f).is_nan() && GgmlType::FP8.level(0xff).is_nan());
}

#[test]
fn the_affine_form_of_blocks_has_the_same_values() {
    for &kind in GgmlType::ALL {
        let weight = blocks(kind).with_interleaved_heads(4).unwrap();
        let affine = weight.to_affine().map(|affine| HostWeight::Affine(affine).floats());
        let has_none = [GgmlType::Q2_K, GgmlType::Q3_K, GgmlType::Q6_K, GgmlType::FP8].contains(&kind);
        assert_eq!(affine, (!has_none).then(|| values(&weight)), "{kind}");
    }
}

/// Matrices of 7 × 160 whose scales lie apart, each with its values.
fn with_scales_apart() -> [(GgmlWeight, Vec<f32>); 2] {
    let (shape, e2m1) = (Shape::new(7, 160), [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0f32]);
    let (nibbles, exponents) = (noise(7 * 80), Vec::from_iter(110..145u8));
    let fp4 = |at: usize| {
        let code = usize::from(nibbles[at / 2] >> (at % 2 * 4) & 15);
        e2m1[code % 8] * [1.0, -1.0][code / 8] * 2f32.powi(i32::from(exponents[at / 32]) - 127)
    };
    let (bytes, scales) = (Vec::from_iter(noise(7 * 160).iter().map(|byte| byte & 0xfe)), [3., 5., 7., 9., 11., 13f32]);
    let fp8 = |at: usize| GgmlType::FP8.level(bytes[at]) * scales[at / 160 / 3 * 2 + at % 160 / 128];
    let weights = [
        GgmlWeight::mxfp4(shape, Bytes::new(nibbles.clone()), Bytes::new(exponents.clone())),
        GgmlWeight::fp8(shape, Bytes::new(bytes.clone()), Bytes::new(scales.to_vec()), Shape::new(3, 128)),
    ];
    let [first, second] = weights.map(Result::unwrap);
    [(first, (0..7 * 160).map(fp4).collect()), (second, (0..7 * 160).map(fp8).collect())]
}

#[test]
fn selected_rows_keep_their_values_and_their_blocks() {
    let in_blocks = blocks(GgmlType::Q3_K).select_rows([0, 1, 2, 3, 2, 1, 0]).unwrap();
    let whole = values(&blocks(GgmlType::Q3_K));
    let mirrored = [0, 1, 2, 3, 2, 1, 0].map(|row| &whole[row * 512..][..512]).concat();
    for (weight, expected) in with_scales_apart().into_iter().chain([(in_blocks, mirrored)]) {
        assert_eq!(values(&weight), expected, "{weight:?}");
        let picked =
            weight.select_rows(2..7).unwrap().select_rows([4, 0, 2, 1]).unwrap().select_rows([2, 0, 3]).unwrap();
        let cols = weight.shape().cols();
        assert_eq!(values(&picked), [4, 6, 3].map(|row| &expected[row * cols..][..cols]).concat(), "{weight:?}");

        let rows = Bytes::new([0, 1, 2].map(|row| picked.row(row)).concat());
        assert_eq!(values(&GgmlWeight::new(picked.kind(), picked.shape(), rows).unwrap()), values(&picked));
        assert!(std::ptr::eq(picked.stored_row(1), weight.stored_row(6)));
        assert!(weight.select_rows([7]).is_err() && weight.select_rows([]).is_err());
    }
}

#[test]
fn scales_that_do_not_fit_their_codes_are_refused() {
    let fp8 = |scales: usize, tile| {
        GgmlWeight::fp8(Shape::new(2, 64), Bytes::new(noise(128)), Bytes::new(vec![1f32; scales]), tile)
    };
    assert!(fp8(2, Shape::new(1, 64)).is_ok());
    assert!(fp8(3, Shape::new(1, 64)).unwrap_err().to_string().contains("take 8 bytes, found 12"));
    assert!(fp8(8, Shape::new(1, 16)).unwrap_err().to_string().contains("a multiple of 32"));
}
