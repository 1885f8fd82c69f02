// Data-parallel logistic regression without torch. Any number of ranks learns the same model:
//
//   mpirun -n 2 ./logistic_regression
//   torchrun --no-python --nproc-per-node 2 ./logistic_regression
#include <array>
#include <cmath>
#include <instep/instep.hpp>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

namespace {

using Vector = std::array<double, 8>;

constexpr int sample_count = 5000;
constexpr int steps = 300;
constexpr double learning_rate = 2;

struct Sample {
  Vector features;
  bool label;
};

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Sample sample_number(int index) {
  constexpr Vector truth{1, -2, 3, 0, 0.5, -1, 2, -3};
  std::mt19937_64 random(static_cast<std::uint64_t>(index));
  std::normal_distribution<double> normal;
  Sample sample{};
  for (double& feature : sample.features) feature = normal(random);
  sample.label = dot(sample.features, truth) + (0.3 * normal(random)) > 0;
  return sample;
}

}  // namespace

int main() try {
  auto world = instep::Group::from_environment();
  std::vector<Sample> mine;
  for (int i = world.rank(); i < sample_count; i += world.size()) mine.push_back(sample_number(i));

  Vector weights{};
  for (int step = 0; step < steps; ++step) {
    Vector gradient{};
    for (const auto& [features, label] : mine) {
      const double error = (1 / (1 + std::exp(-dot(weights, features)))) - (label ? 1 : 0);
      for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] += error * features[i];
    }
    world.all_reduce(std::span(gradient), instep::Op::sum);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i] -= learning_rate * gradient[i] / sample_count;
    }
  }

  int right = 0;
  for (const auto& [features, label] : mine) right += (dot(weights, features) > 0) == label ? 1 : 0;
  world.reduce(std::span(&right, 1), instep::Op::sum, /*root=*/0);
  if (world.rank() == 0) {
    std::cout << world.size() << " ranks: accuracy " << 100.0 * right / sample_count
              << "%, first weight " << weights[0] << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
