Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.Quantization.MemoryTest do
  # What quantised models cost in memory. Not async, as it reads the client's statistics.
  use ExUnit.Case

  import Rexla.Models
  import Rexla.Models.Quantized, only: [matrix: 1]
  import Rexla.Quantization, only: [quantize: 3]

  @compile {:no_warn_undefined, [Axon, Bumblebee]}
  @moduletag :axon

  @width 128
  @matrix @width * @width * 4

  defp network do
    model =
      Enum.reduce(1..8, Axon.input("x"), fn _, x -> Axon.dense(x, @width, use_bias: false) end)

    {model, params(model, Nx.template({1, @width}, :f32))}
  end

  test "quantising works a tensor at a time, and leaves no float copy behind" do
    {model, params} = network()
    run = fn -> Process.put(:result, quantize(model, params, bits: 4, backend: Rexla.Backend)) end
    # Compiled code keeps its constants.
    run.()
    Process.delete(:result)

    before = allocated()
    peak = extra_peak(run)
    {_model, quantized} = Process.get(:result)
    assert allocated() - before == Examples.bytes(quantized)
    assert peak < Examples.bytes(quantized) + 3 * @matrix
  end

  @tag :cuda
  test "a card receives only the result of weights that are on the host" do
    {model, params} = network()
    params = Nx.backend_copy(params, {Rexla.Backend, client: :host})
    run = fn -> Process.put(:result, quantize(model, params, bits: 4, backend: Rexla.Backend)) end
    peak = extra_peak(run)

    {_model, quantized} = Process.get(:result)
    assert %{data: %{buffer: %{client: %{platform: :cuda}}}} = quantized.data["dense_0"]["codes"]
    assert peak == Examples.bytes(quantized)
  end

  test "weights on the device are quantised there, and are still usable" do
    {model, plain} = network()
    params = Nx.backend_copy(plain, Rexla.Backend)
    {_model, quantized} = quantize(model, params, bits: 4)
    [codes, kernel] = [quantized.data["dense_0"]["codes"], params.data["dense_0"]["kernel"]]

    assert Rexla.Case.device(codes) == Rexla.Case.device(kernel)
    assert Nx.to_binary(kernel) == Nx.to_binary(plain.data["dense_0"]["kernel"])

    assert_within(
      matrix(quantized.data["dense_0"]),
      Nx.transpose(kernel),
      2 / 9
    )
  end

  test "layers of many shapes set off no warning about recompilation" do
    Rexla.Case.configure(:check_recompilation, 2)
    model = Enum.reduce([8, 16, 24, 32], Axon.input("x"), &Axon.dense(&2, &1))
    params = params(model, Nx.template({1, 56}, :f32))
    refute ExUnit.CaptureLog.capture_log(fn -> quantize(model, params, []) end) =~ "has compiled"
  end

  describe "generation" do
    @describetag :bumblebee

    # Every matrix is over twice the size of any activation or cache, even in bf16.
    @wide [hidden_size: 1024, intermediate_size: 1536, vocab_size: 2000, num_attention_heads: 8]

    for name <- [:llama, :gpt2], bits <- [4, 8], type <- [:f32, :bf16] do
      test "of #{name} in #{bits} bits and #{type} stores no weight as floats, in the prompt or the loop" do
        spec = spec(unquote(name), @wide)

        for length <- [2, 16] do
          {plan, _weights} = plan(spec, unquote(type), unquote(bits), length, 4)
          assert Enum.any?(plan.kernels, &(&1.launches_in_loops > 0))

          # The smallest matrix is Llama's for keys, which has a quarter of the heads.
          for kernel <- plan.kernels, {_type, shape} <- kernel.results do
            assert Tuple.product(shape) < 1024 * 256, kernel.text
          end
        end
      end
    end

    # The memory of the m2000 profile, less 256 MiB for the driver's context.
    @m2000_bytes 4_221_566_976 - 256 * 2 ** 20

    # Templates are never tied, so this has an embedding more than Llama 3.2 3B.
    @tag :cuda
    test "of a Llama of 3B parameters in 4 bits, with 2,048 tokens of context, fits an M2000" do
      spec =
        spec(:llama,
          vocab_size: 128_256,
          max_positions: 131_072,
          hidden_size: 3072,
          intermediate_size: 8192,
          num_blocks: 28,
          num_attention_heads: 24,
          num_key_value_heads: 8
        )

      for type <- [:f32, :bf16] do
        {plan, weights} = plan(spec, type, 4, 2048 - 128, 128)
        assert weights > 3.0e9 * 4.5 / 8
        assert weights + plan.peak_bytes < @m2000_bytes
      end
    end
  end

  defp plan(spec, type, bits, length, new_tokens) do
    model = Bumblebee.build_model(spec, type: type)
    {model, params} = quantize(model, templates(model, prompt(1)), bits: bits)
    generate = generator(model, spec, max_new_tokens: new_tokens)
    {Rexla.explain(generate, [params, prompt(length)]), Examples.bytes(params)}
  end
end
