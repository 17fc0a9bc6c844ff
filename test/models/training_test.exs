Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.TrainingTest do
  # Not async, as it reads the memory statistics of the whole client.
  use ExUnit.Case

  import Rexla.Models

  @compile {:no_warn_undefined,
            [Axon, Axon.Loop, Axon.Losses, Axon.ModelState, Polaris.Optimizers]}
  @moduletag :axon
  @moduletag :capture_log

  for name <- [:mlp, :cnn, :lstm, :gru, :conv_lstm, :stacked_lstm] do
    test "the #{name}'s loss, gradients and next state are the reference's" do
      {x, y} = batch()
      args = [params(network(unquote(name), :dynamic), x, mode: :train), x, y]

      # The reference's own gradient of a loop is wrong, so it gets the recurrence unrolled.
      found = compiled(step(network(unquote(name), :dynamic)), args)
      assert_within(found, expected(step(network(unquote(name), :static)), args), 1.0e-5)
    end
  end

  for name <- [:mlp, :cnn, :lstm] do
    test "the #{name}'s loss falls in Axon.Loop" do
      %{metrics: metrics} = unquote(name) |> trainer() |> train(epochs: 4, iterations: 10)
      losses = for epoch <- 0..3, do: Nx.to_number(metrics[epoch]["epoch"])

      assert losses == Enum.sort(losses, :desc)
      assert List.last(losses) < hd(losses) / 2
    end
  end

  for name <- [:mlp, :cnn, :lstm] do
    if name != :mlp, do: @tag(:host_only)

    test "the #{name} holds no more memory after 1,000 steps than after 10" do
      test = self()

      note = fn state ->
        send(test, {state.iteration, allocated()})
        {:continue, state}
      end

      unquote(name)
      |> trainer()
      |> Axon.Loop.handle_event(:iteration_completed, note, fn state, _event ->
        state.iteration in [9, 999]
      end)
      |> train(iterations: 1000)

      assert_received {9, early}
      assert_received {999, late}
      assert late <= early
    end
  end

  @tag :host_only
  test "the states of earlier steps do not pile up, though nobody asks for a collection" do
    # Each step replaces 1.7 MB of weights and moments, which would add up to 1.7 GB.
    peak = extra_peak(fn -> :wide_mlp |> trainer() |> train(iterations: 1000) end)
    assert peak < 200_000_000
  end

  defp step(model) do
    {_init, forward} = Axon.build(model, mode: :train)

    fn state, x, y ->
      Nx.Defn.value_and_grad(
        Axon.ModelState.trainable_parameters(state),
        fn parameters ->
          output = forward.(Axon.ModelState.update(state, parameters), x)
          {loss(y, output.prediction), output.state}
        end,
        &elem(&1, 0)
      )
    end
  end

  defp network(name, unroll),
    do: name |> layers(Axon.input("x"), unroll) |> Axon.dense(3, activation: :softmax)

  defp layers(:mlp, x, _), do: x |> Axon.flatten() |> Axon.dense(8, activation: :relu)
  defp layers(:wide_mlp, x, _), do: x |> Axon.flatten() |> Axon.dense(4096, activation: :relu)

  defp layers(:cnn, x, _) do
    # Batch norm cancels a bias, whose gradient would be rounding errors alone.
    x
    |> Axon.reshape({:batch, 5, 6, 1})
    |> Axon.conv(4, kernel_size: 2, use_bias: false)
    |> Axon.batch_norm()
    |> Axon.relu()
    |> Axon.max_pool(kernel_size: 2)
    |> Axon.flatten()
    |> Axon.dropout(rate: 0.25, seed: 1)
  end

  defp layers(name, x, unroll) when name in [:lstm, :gru],
    do: x |> recurrent(name, unroll) |> Axon.nx(& &1[[.., -1]])

  defp layers(:stacked_lstm, x, unroll),
    do: x |> recurrent(:lstm, unroll) |> recurrent(:lstm, unroll) |> Axon.flatten()

  defp layers(:conv_lstm, x, unroll),
    do: x |> Axon.reshape({:batch, 5, 1, 2, 3}) |> recurrent(:conv_lstm, unroll) |> Axon.flatten()

  defp recurrent(x, layer, unroll),
    do: Axon |> apply(layer, [x, 4, [seed: 1, unroll: unroll]]) |> elem(0)

  defp batch do
    labels = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 0, 1]]
    {random({6, 5, 6}, :batch), Rexla.Case.plain(labels, :f32)}
  end

  defp loss(y, prediction),
    do: Axon.Losses.categorical_cross_entropy(y, prediction, reduction: :mean)

  defp trainer(name) do
    network(name, :dynamic)
    |> Axon.Loop.trainer(&loss/2, Polaris.Optimizers.adam(learning_rate: 0.03), log: 0, seed: 1)
    |> Axon.Loop.metric(&loss/2, "epoch")
    |> Map.put(:output_transform, & &1)
  end

  defp train(loop, opts) do
    Axon.Loop.run(
      loop,
      Stream.cycle([batch()]),
      Axon.ModelState.empty(),
      [compiler: Rexla] ++ opts
    )
  end
end
