defmodule Rexla.Gradients.Loops do
  @moduledoc false
  # Loops whose iterations do not commute, as functions of a vector of 3 and a matrix of 3 by 3.

  import Nx.Defn

  defn cell(x, w), do: Nx.tanh(Nx.dot(w, x)) + 0.5 * x

  defn counted(x, w) do
    {x, _, _} = while {x, w, i = 0}, i < 4, do: {cell(x, w), w, i + 1}
    x
  end

  defn counting_down(x, w) do
    {x, _} = while {x, w}, i <- 9..2//-3, do: {cell(x, w) * i / 8, w}
    x
  end

  defn partly_unrolled(x, w) do
    {x, _} =
      while {x, w}, _ <- 1..7, unroll: 3 do
        {cell(x, w), w}
      end

    x
  end

  defn generator(x, w) do
    while x, row <- w, do: Nx.sin(x * row + Nx.reverse(x))
  end

  defn until_large(x, w) do
    {x, _, _} =
      while {x, w, total = Nx.f64(0)}, total < 9 do
        {cell(x, w), w, total + 1 + Nx.sum(x * x)}
      end

    x
  end

  defn one_tensor(x, w) do
    while x = Nx.dot(w, x), Nx.sum(x) < 9, do: x + 1 + Nx.sin(Nx.reverse(x)) / 2
  end

  defn never(x, w) do
    {x, _, _} = while {x, w, i = 5}, i < 4, do: {cell(x, w), w, i + 1}
    {x, _} = while {x = cell(x, w), w}, Nx.sum(x) > 100, do: {cell(x, w), w}
    x
  end

  defn in_sequence(x, w), do: x |> counted(w) |> generator(w) |> until_large(w)

  defn nested(x, w) do
    {x, _} = while {x, w}, _ <- 1..2, do: {x |> counted(w) |> Nx.sin(), w}
    x
  end

  defn triangular(x, w) do
    {x, _} =
      while {x, w}, i <- 0..2 do
        {x, w, _, _} = while {x, w, i, j = 0}, j < i, do: {cell(x, w), w, i, j + 1}
        {x * Nx.cos(w[i]), w}
      end

    x
  end

  defn in_branches(x, w) do
    if Nx.sum(x * x) < 100, do: Nx.sin(counted(x, w)), else: until_large(x, w)
  end

  defn with_branches(x, w) do
    {x, _} =
      while {x, w}, i <- 0..3 do
        y = Nx.sin(x)

        {z, w} =
          cond do
            i == 0 -> {cell(y, w), w}
            i == 2 -> {generator(y, w), w}
            true -> {y * x, w}
          end

        {z * y + x + if(i > 1, do: Nx.dot(z, w), else: z), w}
      end

    x
  end

  # Where the branch is not taken, its loop would never end and its slope is not finite.
  defn guarded(x, w) do
    {x, _} =
      while {x, w}, i <- 0..2 do
        start = (i - 1) * (1 + Nx.sum(x * x))
        y = if start > 0, do: Nx.sqrt(while(start, start < 30, do: start * 2)), else: start
        {cell(x + y / 9, w), w}
      end

    x
  end

  defn one_value_twice(x, w) do
    {x, y, _} =
      while {x, y = x * x, w}, _ <- 1..3 do
        next = cell(x, w) * y
        {next, next, w}
      end

    {x, y}
  end

  defn swapping(x, w) do
    {x, y, _} = while {x, y = w[0], w}, _ <- 1..4, do: {y, cell(x, w) * y, w}
    {x, y}
  end

  defn integer_state(x, w) do
    {x, _, _, _} =
      while {x, w, n = 6, order = Nx.tensor([2, 0, 1])}, n != 1 do
        n = if rem(n, 4) == 0, do: stop_grad(div(n, 4)), else: n + 1
        {cell(Nx.take(x, order), w), w, n, Nx.take(order, order)}
      end

    x
  end

  defn in_a_map(x, w) do
    while state = %{x: x, w: w}, _ <- 1..3 do
      %{x: cell(state.x, state.w), w: state.w * Nx.cos(state.x)}
    end
  end

  defn scan(x, w) do
    {_, _, out} =
      while {x, w, out = Nx.broadcast(Nx.f64(0), {3, 3})}, i <- 0..2 do
        x = Nx.sin(x * w[i] + Nx.take(w, 2 - i))
        {x, w, Nx.put_slice(out, [i, 0], Nx.new_axis(x, 0))}
      end

    out
  end

  defn masked_scan(x, w) do
    {_, _, out} =
      while {x, w, out = 0 * w}, i <- 0..(Nx.axis_size(w, 0) - 1) do
        {x, out} =
          cond do
            i == 1 -> {x * Nx.take(w, i), out}
            i == 7 -> {x, out}
            true -> {Nx.sin(x + w[i] * w[0]), Nx.put_slice(out, [i, 0], Nx.new_axis(x * x, 0))}
          end

        {Nx.tanh(x), w, out}
      end

    out
  end

  defn nested_scan(x, w) do
    {x, _} =
      while {x, w}, i <- 0..(Nx.axis_size(w, 0) - 1) do
        {x, _, _} = while {x, w, i}, j <- 0..2, do: {Nx.sin(x + w[i][j] * Nx.reverse(x)), w, i}
        {x, w}
      end

    x
  end

  defn in_place(x, w) do
    while buffer = Nx.concatenate([x, Nx.flatten(w)]), i <- 1..12 do
      buffer = Nx.put_slice(buffer, [i], Nx.new_axis(Nx.sin(buffer[i - 1] + buffer[i]), 0))
      Nx.put_slice(buffer, [0], Nx.new_axis(buffer[0] * Nx.cos(buffer[i] / 2), 0))
    end
  end

  defn scattering(x, w) do
    while buffer = Nx.concatenate([x, Nx.flatten(w)]), i <- 1..4 do
      at = Nx.new_axis(Nx.stack([i, 2 * i, 2]), 1)
      buffer = Nx.indexed_add(buffer, at, Nx.sin(buffer[0..2] * Nx.sum(buffer * buffer) / 9))
      Nx.indexed_put(buffer, Nx.new_axis(i - 1, 0), buffer[i] * buffer[0])
    end
  end

  defn vectorized(x, w) do
    {rows, _} =
      while {rows = Nx.vectorize(w, :row), x}, _ <- 1..3 do
        {Nx.sin(rows * x + Nx.reverse(rows)), x}
      end

    rows
  end

  defn vectorized_test(x, w) do
    {rows, _} =
      while {rows = Nx.vectorize(w, :row), x}, Nx.sum(rows) < 6 do
        {rows + 1 + Nx.sin(x * Nx.reverse(rows)) / 2, x}
      end

    rows
  end

  defn custom_rule(x, w) do
    {x, _} =
      while {x, w}, _ <- 1..3 do
        y = Nx.dot(w, x)
        {custom_grad(stop_grad(Nx.sin(y)), [y], &[&1 * Nx.cos(y)]), w}
      end

    x
  end

  defn descent(x, w) do
    {x, _} = while {x, w}, _ <- 1..2, do: {x - grad(x, &Nx.sum(counted(&1, w))) / 4, w}
    x
  end

  # The last step is exactly 0, where a norm has no slope.
  defn until_still(x, w) do
    {y, _, _} =
      while {y = x, step = Nx.sum(x * x) + 1, target = Nx.sin(Nx.dot(w, x))}, step > 0 do
        next = Nx.cos(target)
        {next, Nx.LinAlg.norm(next - y), target}
      end

    y
  end

  def names do
    ~w(counted counting_down partly_unrolled generator until_large one_tensor never in_sequence
       nested triangular in_branches with_branches guarded one_value_twice swapping integer_state
       in_a_map scan masked_scan nested_scan in_place scattering vectorized vectorized_test
       custom_rule until_still)a
  end
end
