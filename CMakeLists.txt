cmake_minimum_required(VERSION 3.21...3.31)
project(halfwise LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native STABLE_ABI NB_DOMAIN halfwise csrc/module.cpp)
install(TARGETS _native LIBRARY DESTINATION halfwise/kernels)
