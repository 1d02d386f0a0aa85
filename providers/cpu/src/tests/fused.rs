//! Fused products against their parts, at sizes that are cut into many tasks.

use opsel_ops::fused::*;

use super::*;

#[test]
fn fused_products_give_the_same_bits_as_their_parts() {
    let (cols, x) = (64, noise(1, 110 * 64));
    let dense = |seed, outputs| HostWeight::Dense(floats(seed, Shape::new(outputs, cols), DType::BF16));
    let packed = |outputs| affine(Shape::new(outputs, cols), 4, 32, DType::F16, words(4));
    for context in each_tier(3).into_iter().chain(each_tier_with(2, "bf16").into_iter().take(2)) {
        let hosts = [dense(5, 150), dense(6, 150), packed(150), dense(7, 17)];
        let [gate, up, packed, short] = hosts.map(|host| context.weight(host, WeightRole::Matmul).unwrap());
        let values = |tensor: &Tensor| context.download(tensor).unwrap().floats().into_owned();
        let (matmul, silu) = (context.site::<Matmul>("part").unwrap(), context.site::<SiluAndMul>("part").unwrap());
        let gated = FusedSite::<GatedProjection>::new(&[&matmul, &matmul, &silu]).unwrap();
        let projections = FusedSite::<Projections>::new(&[&matmul as &dyn Part; 4]).unwrap();
        for rows in [110, 1, 3, 17, 110] {
            let x = upload(&context, cols, &x[..rows * cols]);
            let part = |weight| matmul.call(MatmulArgs::new(&x, weight)).unwrap();
            for (gate, up) in [(&gate, &up), (&gate, &packed), (&packed, &packed)] {
                let fused = values(&gated.call(GatedProjectionArgs::new(&x, gate, up)).unwrap());
                assert!(fused == values(&silu.call(SiluAndMulArgs::new(&part(gate), &part(up))).unwrap()));
            }
            let weights = [&short, &packed, &gate, &up];
            let fused = projections.call(ProjectionsArgs::new(&x, &weights)).unwrap();
            assert!(fused.iter().map(values).eq(weights.map(|weight| values(&part(weight)))), "{rows} rows");
        }
        assert_eq!(context.stats().ops.iter().map(|row| row.fused).sum::<u64>(), 5 * (3 * 3 + 4));
    }
}
