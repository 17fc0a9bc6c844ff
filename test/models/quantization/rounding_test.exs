Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.Quantization.RoundingTest do
  use ExUnit.Case, async: true

  import Rexla.Case, only: [plain: 2]
  import Rexla.Models
  import Rexla.Models.Quantized

  @compile {:no_warn_undefined, [Axon, Axon.ModelState]}
  @moduletag :axon

  defp stored(%{shape: {rows, features}} = table, opts) do
    model = Axon.embedding(Axon.input("ids"), rows, features, name: "table")

    {_model, params} =
      Rexla.Quantization.quantize(model, %{"table" => %{"kernel" => table}}, opts)

    params.data["table"]
  end

  defp squared_error(found, expected),
    do: Enum.sum(Enum.zip_with(found, expected, &((&1 - &2) ** 2)))

  defp rounded(weights, bits) do
    levels = 2 ** (bits - 1)

    for group <- Enum.chunk_every(weights, 32),
        scale = Enum.max_by(group, &abs/1) / -levels,
        weight <- group,
        do: min(round(weight / scale), levels - 1) * scale
  end

  test "4-bit codes are packed low bits first, less 8, with an f16 scale for each group" do
    row = Enum.map(-8..7, &(&1 * 0.25))
    table = plain([row ++ Enum.map(row, &(&1 * -2))], :f32)
    %{"codes" => codes, "scales" => scales} = stored(table, bits: 4, group_size: 16)

    assert {codes.type, scales.type} == {{:s, 32}, {:f, 16}}

    assert Nx.to_list(Nx.bitcast(codes, :u32)) == [
             [0x76543210, 0xFEDCBA98, 0x76543210, 0xFEDCBA98]
           ]

    assert Nx.to_list(scales) == [[0.25, -0.5]]
  end

  for bits <- [4, 8] do
    test "#{bits} bits have less squared error than plain rounding with every level" do
      table = random({64, 128}, :table)
      weights = Nx.to_flat_list(table)
      found = table |> stored(bits: unquote(bits)) |> matrix() |> Nx.to_flat_list()
      plain = squared_error(rounded(weights, unquote(bits)), weights)
      assert squared_error(found, weights) < 0.95 * plain
    end

    test "#{bits} bits hold weights of any size, with f32 scales where f16 cannot" do
      for {sizes, type} <- [
            {[1, 0], {:f, 16}},
            {[1, 1.0e-9], {:f, 32}},
            {[1.0e8, 1], {:f, 32}},
            {[1.0e-30, 1.0e38], {:f, 32}}
          ] do
        row = Enum.map(1..32, &(3.4 * :math.sin(&1)))
        rows = for size <- sizes, do: Enum.map(row, &(&1 * size))
        layer = stored(plain(rows, :f32), bits: unquote(bits))
        assert layer["scales"].type == type

        for {found, expected, size} <- Enum.zip([Nx.to_list(matrix(layer)), rows, sizes]) do
          error = Enum.max(Enum.zip_with(found, expected, &abs(&1 - &2)))
          assert error <= 3.4 * size * 1.1 / 2 ** (unquote(bits) - 1)
        end
      end
    end
  end

  test "a column of small weights is rounded more closely than one of large weights" do
    sizes = for column <- 1..32, do: if(column <= 4, do: 0.25, else: 1)
    rows = for row <- Nx.to_list(random({256, 32}, :table)), do: Enum.zip_with(row, sizes, &*/2)
    found = rows |> plain(:f32) |> stored(bits: 4) |> matrix() |> Nx.to_list()

    [small, large] =
      for start <- [0, 4] do
        columns = &Enum.flat_map(&1, fn row -> Enum.slice(row, start, 4) end)
        squared_error(columns.(found), columns.(rows))
      end

    assert small < 0.9 * large
  end

  test "a width that does not divide gets smaller groups, or 8 bits" do
    for {features, opts, codes, groups} <- [
          {128, [bits: 4, group_size: 64], {{:s, 32}, 16}, 2},
          {48, [bits: 4], {{:s, 32}, 6}, 2},
          {40, [bits: 4], {{:s, 32}, 5}, 5},
          {16, [bits: 4, group_size: 128], {{:s, 32}, 2}, 1},
          {100, [bits: 4], {{:s, 8}, 100}, 4},
          {37, [bits: 8], {{:s, 8}, 37}, 1},
          {1, [bits: 4], {{:s, 8}, 1}, 1}
        ] do
      table = random({3, features}, features)
      layer = stored(table, opts)
      assert {layer["codes"].type, elem(layer["codes"].shape, 1)} == codes
      assert layer["scales"].shape == {3, groups}
      # At worst the scale puts a weight at 9 or 129, and the last code is two below that.
      assert_within(matrix(layer), table, if(elem(codes, 0) == {:s, 8}, do: 2 / 129, else: 2 / 9))
    end
  end

  test "no weight is rounded to a level that its type cannot hold" do
    for type <- [:f8, :f16, :bf16], bits <- [4, 8] do
      top = Nx.to_number(Nx.Constants.max_finite(type))
      rows = for row <- 1..40, do: [top, -top | for(i <- 1..30, do: top * :math.sin(row * i))]
      weights = Nx.to_flat_list(matrix(stored(plain(rows, type), bits: bits)))
      assert Enum.max(Enum.map(weights, &abs/1)) <= top
    end
  end

  test "weights that are not finite in f32 are refused, by the layer's name" do
    for {bad, type} <- [nan: :f32, infinity: :bf16, neg_infinity: :f16] ++ [{1.0e39, :f64}] do
      assert_raise ArgumentError, ~r/layer "table": one of its weights is NaN, infinite/, fn ->
        stored(plain([List.replace_at(List.duplicate(1.0, 64), 41, bad)], type), bits: 4)
      end
    end
  end
end
