// Random inputs and assertions for the native checks.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "simd/kernels.h"

inline std::mt19937 generator;

inline std::vector<float> random_floats(std::size_t n, float scale = 1) {
  std::vector<float> values(n);
  for (float& value : values) value = std::normal_distribution<float>(0, scale)(generator);
  return values;
}

inline void expect_near(double actual, double expected, double tolerance, const char* what) {
  if (std::abs(actual - expected) <= tolerance) return;
  std::fprintf(stderr, "%s: got %.9g, expected %.9g\n", what, actual, expected);
  std::exit(1);
}

inline void expect_true(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "this does not hold: %s\n", what);
  std::exit(1);
}

void check_beams();
void check_buffer();
void check_kernels();
void check_integer_kernels(const fastdt::simd::Kernels& kernels);
void check_emulated_vnni();
void check_training();
void check_engine();
void check_program(const char* path);
