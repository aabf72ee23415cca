from experiments.speed.gpu_program import kernels

HLO = """HloModule step

%fused (p: f32[8,4]) -> f32[8,4] {
  %p = f32[8,4]{1,0} parameter(0)
  ROOT %inner = f32[8,4]{1,0} copy(%p)
}

%body.1 (x: bf16[8,4]) -> bf16[8,4] {
  %x = bf16[8,4]{1,0} parameter(0)
  ROOT %copy.2 = bf16[8,4]{0,1} copy(%x)
}

ENTRY %main (a: f32[8,4]) -> bf16[8,4] {
  %a = f32[8,4]{1,0} parameter(0)
  %convert_fusion.1 = (bf16[8,4]{1,0}, f32[]) fusion(%a), kind=kLoop, calls=%fused
  ROOT %w = bf16[8,4]{1,0} while(%a), body=%body.1, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_a_kernel_moves_its_operands_and_results_in_every_trip_of_its_loop():
    assert dict(kernels(HLO)) == {
        "copy bf16[8,4]": 3 * (64 + 64),
        "convert_fusion bf16[8,4] f32[]": 128 + 64 + 4,
    }
