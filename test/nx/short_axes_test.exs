defmodule Rexla.ShortAxesTest do
  # Maps whose axes are too short for the usual tiles of the CPU, and large enough to get others.
  use Rexla.Case, async: true

  @moduletag :host_only

  defp counting(shape, type \\ :s32), do: Nx.iota(shape, type: type, backend: Nx.BinaryBackend)

  defp shapes do
    :rand.seed(:exsss, 1)
    short = for _ <- 1..6, do: List.to_tuple(for _ <- 1..7, do: Enum.random([2, 3, 3, 4, 5]))
    [{23, 2, 64, 5}, {3, 700, 2}, {300, 7, 3} | short]
  end

  test "transposes, with a broadcast operand" do
    for shape <- shapes(), type <- [:u8, :s32, :f64] do
      axes = Enum.shuffle(Nx.axes(shape))
      other = shape |> Tuple.to_list() |> Enum.map(&Enum.random([1, &1])) |> List.to_tuple()
      fun = &Nx.transpose(Nx.add(&1, &2), axes: axes)
      assert_agrees(fun, [counting(shape, type), counting(other, type)])
    end
  end

  test "interior padding" do
    for shape <- [{3000}, {3001}, {70, 37}, {900, 2} | shapes()], type <- [:u8, :s32] do
      padded = Enum.take_random(Nx.axes(shape), 2)

      edges =
        &if(&1 in padded,
          do: {Enum.random(0..2), Enum.random(-1..1), Enum.random(1..2)},
          else: {0, 0, 0}
        )

      config = Enum.map(Nx.axes(shape), edges)
      assert_agrees(&Nx.pad(&1, Nx.u8(9), config), [counting(shape, type)])
    end
  end

  test "gathers and updates along a short axis" do
    for shape <- shapes() do
      {x, axis} = {counting(shape), tuple_size(shape) - Enum.random(1..2)}
      at = Nx.remainder(Nx.quotient(x, 3), elem(shape, axis))
      assert_agrees(&Nx.take_along_axis(&1, &2, axis: axis), [x, at])

      part = shape |> put_elem(axis, elem(shape, axis) - 1) |> counting() |> Nx.negate()
      starts = &for(each <- Nx.axes(shape), do: if(each == axis, do: &1, else: 0))
      assert_agrees(&Nx.put_slice(&1, starts.(&3), &2), [x, part, plain(1)])
    end
  end

  test "reversed rows around the length of a chunk" do
    for length <- [15, 16, 17, 33],
        type <- [:u8, :s16, :f32, :f64],
        do: assert_agrees(&Nx.reverse(&1, axes: [1]), [counting({3, length}, type)])
  end
end
