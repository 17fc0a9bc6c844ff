Code.require_file("differences.exs", __DIR__)

defmodule Rexla.Gradients.AttentionTest do
  # Attention in f64 is not fused, so its differences check the fused gradient in f32.
  use Rexla.Case, async: true

  import Nx.Defn

  alias Nx.Defn.Composite
  alias Rexla.Gradients.Differences

  # Pairs of heads share their keys and values, and the bias is learned.
  defnp loss({q, k, v, bias}, dy, opts) do
    {batch, heads, tokens, depth} = shape = Nx.shape(q)

    repeat =
      &(&1
        |> Nx.new_axis(2)
        |> Nx.broadcast({batch, div(heads, 2), 2, tokens, depth})
        |> Nx.reshape(shape))

    scores = Nx.dot(q, [3], [0, 1], repeat.(k), [3], [0, 1]) * 0.5 + bias
    sees = Nx.iota({tokens, tokens}, axis: 1) <= Nx.iota({tokens, tokens}, axis: 0)
    logits = scores + Nx.select(sees, 0.0, -1.0e9)
    powers = Nx.exp(logits - stop_grad(Nx.reduce_max(logits, axes: [3], keep_axes: true)))
    weights = powers / Nx.sum(powers, axes: [3], keep_axes: true)

    weights =
      if opts[:dropout] do
        {noise, _} = Nx.Random.uniform(Nx.Random.key(1), shape: Nx.shape(weights))
        Nx.select(noise < 0.75, weights / 0.75, 0.0)
      else
        weights
      end

    Nx.sum(Nx.dot(weights, [3], [0, 1], repeat.(v), [2], [0, 1]) * dy)
  end

  defn(value(args, dy, opts \\ []), do: loss(args, dy, opts))
  defn(gradient(args, dy, opts \\ []), do: grad(args, &loss(&1, dy, opts)))

  # The first query sees no key, so its softmax is NaN, and its divisor 0.
  defnp guarded(x, opts) do
    sees = Nx.iota({32, 32}, axis: 0) > Nx.iota({32, 32}, axis: 1)
    scores = Nx.dot(x, [1], x, [1])

    logits =
      if opts[:divides], do: scores, else: Nx.select(sees, scores, Nx.Constants.neg_infinity())

    powers = Nx.exp(logits - stop_grad(Nx.reduce_max(logits, axes: [1], keep_axes: true)))
    weights = powers / Nx.sum(powers, axes: [1], keep_axes: true)
    weights = if opts[:divides], do: weights / Nx.iota({32, 1}), else: weights

    kept =
      if opts[:multiplies],
        do: weights * Nx.select(sees, 2.0, 0.0),
        else: Nx.select(sees, weights, 0.0)

    Nx.dot(kept, x)
  end

  defn(guarded_value(x, opts \\ []), do: Nx.sum(guarded(x, opts)))
  defn(guarded_both(x, opts \\ []), do: value_and_grad(x, &Nx.sum(guarded(&1, opts))))

  test "a select on the weights hides a row of NaN, and a factor of 0 does not" do
    x = Nx.sin(Nx.iota({32, 4}, type: :f32))

    assert Nx.to_number(
             Rexla.jit_apply(&guarded_value(&1, divides: false, multiplies: true), [x])
           ) == :nan

    for opts <- [[divides: false, multiplies: false], [divides: true, multiplies: false]] do
      assert Enum.any?(
               Rexla.explain(&guarded_value(&1, opts), [x]).kernels,
               &(&1.skeleton == "attention")
             )

      exact = Nx.to_number(Rexla.jit_apply(&guarded_value(&1, opts), [Nx.as_type(x, :f64)]))
      {under_grad, _} = Rexla.jit_apply(&guarded_both(&1, opts), [x])

      for found <- [Rexla.jit_apply(&guarded_value(&1, opts), [x]), under_grad],
          do: assert_in_delta(Nx.to_number(found), exact, 1.0e-4)
    end
  end

  for heads <- [2, 8], dropout <- [false, true] do
    test "with #{heads} heads and dropout: #{dropout}, it is fused and agrees with differences" do
      :rand.seed(:exsss, 1)
      random = &Differences.random/1
      {heads, opts} = {unquote(heads), [dropout: unquote(dropout)]}
      {own, shared} = {{1, heads, 33, 4}, {1, div(heads, 2), 33, 4}}
      args = List.to_tuple(Enum.map([own, shared, shared, {33, 33}], random))
      dy = random.(own)

      narrow = Composite.traverse({args, dy}, &Nx.as_type(&1, :f32)) |> Tuple.to_list()

      skeletons =
        for kernel <- Rexla.explain(&gradient(&1, &2, opts), narrow).kernels, do: kernel.skeleton

      assert "gemm_chain" in skeletons and "contract" not in skeletons
      found = Rexla.jit_apply(&gradient(&1, &2, opts), narrow, precision: :highest)
      value = Rexla.jit(&value(&1, &2, opts), client: :host)

      for position <- 0..3 do
        direction = random.(elem(args, position).shape)
        step = &Nx.multiply(direction, plain(&1, :f64))

        at =
          &Nx.to_number(
            value.(put_elem(args, position, Nx.add(elem(args, position), step.(&1))), dy)
          )

        terms = Nx.multiply(Nx.backend_copy(elem(found, position), Nx.BinaryBackend), direction)
        bound = 1.0e-5 * Nx.to_number(Nx.sum(Nx.abs(terms)))
        assert_in_delta Nx.to_number(Nx.sum(terms)), (at.(1.0e-5) - at.(-1.0e-5)) / 2.0e-5, bound
      end
    end
  end
end
