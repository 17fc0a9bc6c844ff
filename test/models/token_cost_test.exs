Code.require_file("../core/support.exs", __DIR__)

defmodule Rexla.Models.TokenCostTest do
  # How often generation waits for the GPU, and what it launches and reads. The simulator counts for a
  # whole process, so each test has a VM of its own.
  use ExUnit.Case, async: true

  @moduletag bumblebee: true, cuda: true, tmp_dir: true
  @moduletag skip: !System.get_env("REXLA_SIM_PROFILE")

  @two_layers [decoder_num_blocks: 2]

  for {name, config, spec} <- [
        {:llama, [], []},
        {:whisper, [forced_token_ids: [{1, 4}, {2, 7}], suppressed_token_ids: [3, 5]],
         [decoder_max_positions: 16] ++ @two_layers},
        {:t5, [], @two_layers},
        {:bart, [forced_bos_token_id: 2, forced_eos_token_id: 3], @two_layers}
      ] do
    test "a token of #{name} is one read and one graph, and is the CPU's", %{tmp_dir: folder} do
      code = """
      import ExUnit.Assertions
      {:ok, _} = Application.ensure_all_started([:nx, :rexla])
      Code.require_file("test/models/token_cost.exs")
      cost = apply(Rexla.Models.TokenCost, :per_token, #{unquote(inspect([name, config, [spec: spec]]))})
      assert %{reads: 1.0, graphs: 1.0, loose: +0.0} = cost
      """

      Rexla.CoreSupport.assert_passes(code, [{"REXLA_SIM_CONTROL", folder}])
    end
  end

  for bits <- [nil, 4] do
    @tag timeout: 600_000
    test "a token of Llama in #{bits || 32} bits is five launches a layer, and wastes few bytes",
         %{tmp_dir: folder} do
      code = """
      import ExUnit.Assertions
      {:ok, _} = Application.ensure_all_started([:nx, :rexla])
      Code.require_file("test/models/token_cost.exs")
      cost = &apply(Rexla.Models.TokenCost, :decoding, [#{inspect(unquote(bits))}, &1, &2])
      {padded, deeper} = {cost.(2, 128), cost.(3, 3)}
      assert deeper.launches - padded.launches == 5
      assert padded.read >= 0.99 * padded.least and padded.read <= 1.1 * padded.least
      """

      settings = [{"REXLA_CUDA_GRAPHS", "off"}, {"REXLA_SIM_TRAFFIC", "keep"}]
      Rexla.CoreSupport.assert_passes(code, [{"REXLA_SIM_CONTROL", folder} | settings])
    end
  end
end
